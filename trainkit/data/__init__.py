"""Turns the user's loader into numbered, seeded batches, and shares them out among the ranks.

A window is the batches of one update. A map-style dataset becomes an IndexedSource, and anything else a StreamSource.
"""

from trainkit.data.batches import leaves, map_leaves, named_parts, row_count, take_rows, tensors
from trainkit.data.datasets import class_names, file_of
from trainkit.data.generators import (
    GENERATORS,
    deterministic_kernels,
    generator_state,
    generators_kept,
    is_seedable,
    seed_everything,
    set_generator_state,
)
from trainkit.data.indexed import IndexedSource
from trainkit.data.inspection import is_finite, non_finite, same_bits, tensors_in
from trainkit.data.seeding import derive, reseed
from trainkit.data.source import Batch, Position, Source, Window, length
from trainkit.data.stream import StreamSource
from trainkit.parallel.values import fingerprint, has_values

__all__ = [
    "GENERATORS",
    "Batch",
    "IndexedSource",
    "Position",
    "Source",
    "StreamSource",
    "Window",
    "class_names",
    "derive",
    "deterministic_kernels",
    "file_of",
    "fingerprint",
    "generator_state",
    "generators_kept",
    "has_values",
    "is_finite",
    "is_seedable",
    "leaves",
    "length",
    "map_leaves",
    "named_parts",
    "non_finite",
    "reseed",
    "row_count",
    "same_bits",
    "seed_everything",
    "set_generator_state",
    "take_rows",
    "tensors",
    "tensors_in",
]
