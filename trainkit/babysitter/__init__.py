"""Watches a run while it trains, and gives records and alerts."""
