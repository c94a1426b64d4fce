"""The run folder: checkpoints and their format, the log of metrics, and resuming."""
