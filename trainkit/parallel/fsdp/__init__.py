"""Fully sharded data parallelism, on torch's `fully_shard`. Begin with `strategy.py`, and see docs/sharding.md."""
