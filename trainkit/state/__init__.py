"""The training state: kept aside in memory, written to disk, and put back."""
