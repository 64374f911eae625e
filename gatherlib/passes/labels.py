"""Says which samples a kept batch holds, and works out the rows of a result from that."""

from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


class Label(NamedTuple):
    fingerprint: int
    indices: bytes = b""
    """An int64 for each sample. Empty for a stream, and for keys that are no integers."""
    checksums: bytes = b""
    """An int64 for each item of `map_batches`, which shows whether the item has changed."""


def as_bytes(indices: Any) -> bytes:
    if indices is None:
        return b""
    try:
        return array("q", indices.tolist() if hasattr(indices, "tolist") else indices).tobytes()
    except (TypeError, OverflowError):  # A data set may have keys of any type.
        return b""


def joined(parts: Iterable[bytes]) -> Any:
    """Return the indices or checksums of several labels, as one array."""
    return np.frombuffer(b"".join(parts), np.int64)


def latest_rows(indices: Any, items: int) -> Any:
    """Return the last row that has each index below `items`, or -1 where none has.

    >>> latest_rows(np.array([2, 0, 7, 2]), 3).tolist()
    [1, -1, 3]
    """
    rows = np.full(items, -1)
    within = np.flatnonzero(indices < items)
    np.maximum.at(rows, indices[within], within)
    return rows
