"""Watches a run while it trains: logs statistics of the weights, and reports trouble.

Every 10 to 100 steps the Babysitter takes a "look": it measures one update, and calls each alert's `on_look`.
An alert is a dataclass whose fields are its state, in plain values and tensors. It may return the same finding
again and again, since `Notices` drops repeats.

Checkpoints store that state under the names of the classes and their fields, so never rename those.
"""
