"""What a step is made of: the user's program, its objective, the step itself and validation."""
