"""The toolbox: each check on its own, for plain PyTorch objects."""
