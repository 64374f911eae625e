"""Reads stored rows in another order, a piece at a time, without reading any batch twice."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import numpy as np

from gatherlib.passes import labels
from gatherlib.passes.labels import Label
from gatherlib.payload.packing import PackedBatch, pack
from gatherlib.payload.tree import Tree
from gatherlib.storage import batch_files
from gatherlib.storage.batch_files import Entry

Merge: TypeAlias = Callable[[list[PackedBatch], Any], Tree]
"""Joins batches, and takes the given rows of them."""


def in_order(chunks: list[list[Entry]], rows: Any, merge: Merge) -> Iterator[Tree]:
    """Yield pieces that hold `rows`, which count through all chunks, in that order."""
    counts = [sum(len(entry.label.indices) // 8 for entry in chunk) for chunk in chunks]
    positions = np.full(sum(counts), -1)
    positions[rows] = np.arange(len(rows))
    parts = np.split(positions, np.cumsum(counts)[:-1])
    sorted_chunks = (
        _sorted(batches, own, merge)
        for batches, own in zip(map(batch_files.Reader().load, chunks), parts, strict=False)
        if (own >= 0).any()
    )
    if len(chunks) == 1 or (np.diff(rows) > 0).all():
        yield from (tree for tree, _ in sorted_chunks)
        return
    # Any piece may have rows of any chunk, so each chunk is first dealt out to the pieces, on disk.
    rows_per_piece = len(rows) // len(chunks) + 1
    pieces: list[list[Entry]] = [[] for _ in chunks]
    with TemporaryDirectory(prefix="gatherlib-") as folder:
        for tree, own in sorted_chunks:
            shares = list(_shares(tree, own, rows_per_piece))
            for entry in batch_files.write(Path(folder), "", shares):
                pieces[entry.place].append(entry)
        reader = batch_files.Reader()
        for entries in filter(None, pieces):
            own = labels.joined(entry.label.indices for entry in entries)
            yield _sorted(reader.load(entries), own, merge)[0]


def _sorted(batches: list[PackedBatch], positions: Any, merge: Merge) -> tuple[Tree, Any]:
    """The rows that have a position, by position, and those positions."""
    order = np.argsort(positions)[np.count_nonzero(positions < 0) :]
    return merge(batches, order), positions[order]


def _shares(tree: Tree, positions: Any, rows_per_piece: int) -> Iterator[tuple[PackedBatch, Label]]:
    """Each piece's rows of a sorted chunk, as a batch whose place is the piece's number."""
    numbers, starts = np.unique(positions // rows_per_piece, return_index=True)
    bounds = [*starts.tolist(), len(positions)]
    for number, rows in zip(numbers.tolist(), map(slice, bounds, bounds[1:]), strict=True):
        yield pack(tree, number, rows, keep="disk"), Label(0, positions[rows].tobytes())
