"""Training loops that trainkit does not own."""
