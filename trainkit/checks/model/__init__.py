"""Rules about the model's layers, modes and initial weights."""
