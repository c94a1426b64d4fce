"""The built-in recipes. Each has `build(cfg)`, and its defaults in configs/."""
