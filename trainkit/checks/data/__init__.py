"""The data scan: checks that need only the samples."""
