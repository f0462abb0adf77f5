"""Array type aliases and helpers."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]
Float32Array = NDArray[np.float32]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
StructArray = NDArray[Any]  # a structured array: its elements have named fields
StructScalar = Any  # one such element; in compiled code its fields are attributes


def create_struct_dtype(**fields: type) -> np.dtype[Any]:
    return np.dtype(list(fields.items()), align=True)


def sum_sequentially(start: ArrayLike, rows: FloatArray) -> FloatArray:
    """Add `rows` to `start` in order, so that rounding does not depend on batching."""
    terms = np.empty((len(rows) + 1, rows.shape[1]))
    terms[0] = start
    terms[1:] = rows
    total: FloatArray = np.add.reduce(terms)
    return total


def raise_mmap_threshold() -> None:
    """Make glibc reuse the memory of large arrays instead of mapping new pages for each.

    Freeing a block raises its dynamic threshold to that size, up to 32 MiB, and it then retains
    twice as much: see M_MMAP_THRESHOLD in mallopt(3). Other allocators are unaffected.
    """
    np.empty(30 << 20, np.uint8)
