"""The folder of `map_batches`, which is resumed item by item.

A stored batch is never changed. Each call gives its batches higher places than those before it, so
an item's result is in the last batch that has the item. A batch with no such result is not read.
"""

import time
from bisect import bisect
from collections.abc import Mapping
from dataclasses import replace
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
        self._labels: dict[int, Label] = {}

    def stored_items(self, items: int) -> tuple[Any, Any]:
        """Return the indices below `items` that have a result, and the checksums that they had."""
        own = {place: label for place, label, _ in self.labels()}
        shared = engine.share(self._group, "reading a folder's items", own)
        self._labels = {place: label for of_rank in shared for place, label in of_rank.items()}
        stored = [self._labels[place] for place in sorted(self._labels)]
        rows = labels.latest_rows(labels.joined(x.indices for x in stored), items)
        indices = np.flatnonzero(rows >= 0)
        return indices, labels.joined(x.checksums for x in stored)[rows[indices]]

    def begin(self, seed: int, items: int, outdated: list[int]) -> None:
        """Write down what the input is now, and leave out the batches that it has no use for."""
        found = Input(self._run, items, self._first_place, outdated, checked=[])
        current = set(_in_use(sorted(self._labels), self._labels, found))
        starts_and_stops = sorted(current ^ {place + 1 for place in current})
        entries = [entry for entry in self._stored.entries if entry.place in current]
        self._stored = self._stored._replace(entries=entries)
        self._describe_run(str(seed))
        with self._writing():
            metadata.write_input(self.path, replace(found, checked=starts_and_stops))

    def put(self, batch: PackedBatch, label: Label) -> None:
        super().put(batch._replace(place=self._first_place + batch.place), label)


def current_results(stored: Mapping[int, Label], found: Input) -> tuple[list[int], Any]:
    """Return the places of the batches that hold a current result, and the items' rows in those."""
    # A host that the latest call did not have may hold results for another input.
    places = [x for x in sorted(stored) if x >= found.first_place or bisect(found.checked, x) % 2]
    places = _in_use(places, stored, found)
    rows = _rows_in(places, stored, found)
    return places, rows[rows >= 0]


def _in_use(places: list[int], stored: Mapping[int, Label], found: Input) -> list[int]:
    """Those whose batches hold some item's latest result."""
    rows = _rows_in(places, stored, found)
    ends = np.cumsum([len(stored[x].indices) // 8 for x in places])
    return [places[n] for n in np.unique(np.searchsorted(ends, rows[rows >= 0], "right"))]


def _rows_in(places: list[int], stored: Mapping[int, Label], found: Input) -> Any:
    """Each item's row among those batches, or -1 for none."""
    rows = labels.latest_rows(labels.joined(stored[x].indices for x in places), found.items)
    earlier = sum(len(stored[x].indices) // 8 for x in places if x < found.first_place)
    outdated = np.array(found.outdated, np.int64)
    rows[outdated[rows[outdated] < earlier]] = -1
    return rows
