"""Watches a run while it trains: records, alerts, and `watch` for loops that are not ours."""
