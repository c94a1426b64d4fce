"""The ranks, and the strategies that say what differs between one process and several."""
