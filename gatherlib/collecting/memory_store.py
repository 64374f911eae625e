"""Where a Collector without a folder keeps its batches. It answers as an `OpenFolder` does."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from gatherlib.passes.labels import Label
from gatherlib.payload.columns import Columns
from gatherlib.payload.packing import PackedBatch
from gatherlib.payload.spec import Layout
from gatherlib.payload.tree import Tree


class MemoryStore:
    def __init__(self) -> None:
        self.batches: list[PackedBatch] = []
        self.columns: Columns | None = None
        # A record for each batch would take ten times the memory.
        self._places, self._bounds, self._indices = array("q"), array("q", [0]), bytearray()

    def put(self, batch: PackedBatch, label: Label) -> None:
        self.batches.append(batch)
        self._note(batch.place, label)

    def put_in_columns(self, tree: Tree, place: int, label: Label) -> bool:
        """Return whether the batch fits them, and so has been kept."""
        if fits := self.columns is not None and self.columns.add(tree, place):
            self._note(place, label)
        return fits

    def sizes(self) -> dict[int, int]:
        return {batch.place: batch.size for batch in self.all_batches()}

    def labels(self) -> Iterator[tuple[int, Label, Layout]]:
        layouts = {batch.place: batch.layout for batch in self.all_batches()}
        for place, (start, stop) in zip(self._places, pairwise(self._bounds), strict=True):
            yield place, Label(0, bytes(self._indices[start:stop])), layouts[place]

    def batch_reader(self) -> Callable[[Iterable[int]], list[PackedBatch]]:
        by_place = {batch.place: batch for batch in self.all_batches()}
        return lambda places: [by_place[place] for place in places if place in by_place]

    def all_batches(self) -> list[PackedBatch]:
        """Take the columns apart, and return the batches by place."""
        if self.columns:
            self.batches += self.columns.as_batches()
            self.batches.sort(key=lambda batch: batch.place)
            self.columns = None
        return self.batches

    def _note(self, place: int, label: Label) -> None:
        self._indices += label.indices
        self._places.append(place)
        self._bounds.append(len(self._indices))
