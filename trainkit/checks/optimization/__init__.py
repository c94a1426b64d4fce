"""Rules about the update: the optimizer, its settings and schedule, and resuming."""
