"""Row selection that bounds the memory used for a table of any size."""

import numpy as np

from speakerver.arrays import IntArray

CHUNK_VALUES = 1_000_000


def get_chunk_row_count(values: np.ndarray) -> int:
    """Return the number of rows of `values` that hold about `CHUNK_VALUES` elements."""
    return max(1, CHUNK_VALUES // values.shape[1])


def sample_row_indices(row_count: int, max_count: int, rng: np.random.Generator) -> IntArray:
    """Return all indices below `row_count`, or a random one from each of `max_count` equal intervals."""
    if row_count <= max_count:
        return np.arange(row_count)
    edges = np.arange(max_count + 1) * row_count // max_count
    return rng.integers(edges[:-1], edges[1:])
