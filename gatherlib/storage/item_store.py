"""The folder of `map_batches`, which is resumed item by item.

A stored batch is never changed. Each call gives its batches higher places than those before it, so
an item's result is in the last batch that has the item.
"""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from gatherlib.exchange import engine
from gatherlib.groups import Group
from gatherlib.passes import labels
from gatherlib.passes.labels import Label
from gatherlib.payload.packing import PackedBatch
from gatherlib.payload.padding import Padding
from gatherlib.storage import metadata
from gatherlib.storage.folder import OpenFolder
from gatherlib.storage.metadata import Input


class ItemStore(OpenFolder):
    def __init__(self, group: Group, folder: Any, key: str | None, padding: Padding) -> None:
        super().__init__(group, folder, key, padding, metadata.OF_ITEMS)
        self.seed = int(self._stored_run.random) if self._stored_run else None
        # By the clock, so that they are also above those on a host that this job does not have.
        after = max(time.time_ns() // 1000, max(self._stored.done, default=0) + 1)
        self._first_place = engine.from_first([group], "opening a folder", lambda: after)

    def stored_items(self, items: int) -> tuple[Any, Any]:
        """Return the indices below `items` that have a result, and the checksums that they had."""
        own = [(place, label) for place, label, _ in self.labels()]
        shared = engine.share(self._group, "reading a folder's items", own)
        stored = [label for _, label in sorted(pair for pairs in shared for pair in pairs)]
        rows = labels.latest_rows(labels.joined(x.indices for x in stored), items)
        indices = np.flatnonzero(rows >= 0)
        return indices, labels.joined(x.checksums for x in stored)[rows[indices]]

    def begin(self, seed: int, items: int, outdated: list[int]) -> None:
        """Write down what the input is now."""
        self._describe_run(str(seed))
        with self._writing():
            metadata.write_input(self.path, Input(self._run, items, self._first_place, outdated))

    def put(self, batch: PackedBatch, label: Label) -> None:
        super().put(batch._replace(place=self._first_place + batch.place), label)


def current_rows(stored: Mapping[int, Label], found: Input) -> Any:
    """Return each item's row among the batches in the order of their places, or -1 for none."""
    places = sorted(stored)
    rows = labels.latest_rows(labels.joined(stored[x].indices for x in places), found.items)
    earlier = sum(len(stored[x].indices) // 8 for x in places if x < found.first_place)
    outdated = np.array(found.outdated, np.int64)
    rows[outdated[rows[outdated] < earlier]] = -1
    return rows
