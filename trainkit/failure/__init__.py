"""Handles a failed step: saves it, finds the sample and the line that caused it, and replays it.

Start at guard.py, which decides what a failure leads to. capture.py saves it, and explain.py finds its cause.
"""
