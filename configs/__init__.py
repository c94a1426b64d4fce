"""The defaults of the built-in recipes, and launch files."""
