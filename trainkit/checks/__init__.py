"""Preflight's rules. Each module declares its codes and its checks, and the registry finds it by itself."""
