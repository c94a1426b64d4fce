"""Preflight's checks. Each gets the step and scratch state, returns findings, and prints nothing."""
