"""Rules about samples, batches and splits."""
