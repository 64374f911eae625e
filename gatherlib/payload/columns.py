"""Keeps many small batches as one run of bytes for each field, which is quick to fill and send."""

from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
from torch import Tensor

from gatherlib.payload.codecs import dense
from gatherlib.payload.containers import Container
from gatherlib.payload.packing import PackedBatch
from gatherlib.payload.spec import Layout
from gatherlib.payload.tree import Tree

_LARGEST_FIELD_BYTES = 16 << 10
_NAMES = {dense.torch_dtype(name): name for name in dense.NUMPY_NAMES}


class Columns:
    """For batches that differ from `layout` only in their number of rows."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._outline = [(path, spec.dtype, spec.shape[1:]) for path, spec in layout]
        self._columns = [bytearray() for _, spec in layout if spec.buffers]
        self.places, self.rows = array("q"), array("q")

    @property
    def size(self) -> int:
        return sum(map(len, self._columns))

    def add(self, tree: Tree, place: int) -> bool:
        """Keep a copy, if all fields are small tensors with the same rows. Returns whether so."""
        outline, parts, rows = [], [], set()
        for path, node in tree.items():
            if type(node) is Container:
                outline.append((path, node.name, ()))
                continue
            if type(node) is not Tensor or not (name := _NAMES.get(node.dtype)):
                return False
            if not (node.is_cpu and dense.is_dense(node)) or node.nbytes > _LARGEST_FIELD_BYTES:
                return False
            values = node.numpy(force=True)
            outline.append((path, name, values.shape[1:]))
            parts.append(values.tobytes())
            rows.add(values.shape[:1])
        if outline != self._outline or len(rows) != 1 or (count := rows.pop()) == (0,):
            return False
        for column, part in zip(self._columns, parts, strict=True):
            column += part
        self.places.append(place)
        self.rows.append(count[0] if count else 1)
        return True

    def as_one_batch(self, place: int) -> PackedBatch:
        return PackedBatch(place, self._with_rows(sum(self.rows)), list(self._columns))

    def as_batches(self) -> Iterator[PackedBatch]:
        """Yield each batch as a view. Nothing can be added afterwards."""
        specs = [spec for _, spec in self._layout if spec.buffers]
        widths = [prod(x.shape[1:]) * dense.torch_dtype(x.dtype).itemsize for x in specs]
        views, layouts = [memoryview(x) for x in self._columns], cache(self._with_rows)
        start = 0
        for place, rows in zip(self.places, self.rows, strict=True):
            pairs = zip(views, widths, strict=True)
            buffers: Any = [view[start * width : (start + rows) * width] for view, width in pairs]
            yield PackedBatch(place, layouts(rows), buffers)
            start += rows

    def _with_rows(self, rows: int) -> Layout:
        return tuple(
            (path, spec._replace(shape=(rows, *spec.shape[1:])) if spec.buffers else spec)
            for path, spec in self._layout
        )


def rows_by_place(places: Sequence[Any], rows: Sequence[Any]) -> Any:
    """Given those of each rank's `Columns`, return the order of one process for all their rows.

    >>> rows_by_place([[0, 2], [1]], [[2, 1], [2]]).tolist()
    [0, 1, 3, 4, 2]
    """
    counts = np.concatenate(rows).astype(np.int64)
    order = np.argsort(np.concatenate(places), kind="stable")
    starts_now, counts_then = (np.cumsum(counts) - counts)[order], counts[order]
    starts_then = np.cumsum(counts_then) - counts_then
    return np.arange(counts.sum()) + np.repeat(starts_now - starts_then, counts_then)
