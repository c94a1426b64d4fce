"""From a failed step to its sample, its line and a replay."""
