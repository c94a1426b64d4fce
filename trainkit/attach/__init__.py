"""`watch`, for training loops that trainkit does not own."""
