"""A source with Accelerate's options: batches on a device, split in pieces, or read by one rank."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from gatherlib.groups import Group
from gatherlib.integrations.accelerate.dispatching import Dispatcher
from gatherlib.loading.loader import source_for
from gatherlib.loading.sources.base import Keeps, Loaded, LoadFailure, Reading, Source
from gatherlib.loading.sources.padding import padded
from gatherlib.loading.sources.streamed import StreamedSource
from gatherlib.passes.turns import Batch, Turn


class AcceleratedSource(Source):
    """The user's loader, read as Accelerate's configuration asks.

    Args:
        place: Applied to each loaded batch.
        dispatch: The first rank reads for all.
        piece_size: Cut each batch into pieces of so many samples, as `split_batches` does.
        trusts_first_rank: Do not check that the other ranks would read the same.
    """

    def __init__(
        self,
        loader: Any,
        group: Group,
        even_batches: bool,
        place: Callable[[Any], Any] | None = None,
        dispatch: bool = False,
        piece_size: int | None = None,
        trusts_first_rank: bool = False,
    ) -> None:
        super().__init__(loader, group)
        make = StreamedSource if dispatch else source_for
        self._inner = make(loader, group, even_batches and not piece_size)
        self._group, self._place, self._piece_size = group, place, piece_size
        self._dispatcher = Dispatcher(loader, group, trusts_first_rank) if dispatch else None
        self.is_read_by_all = not dispatch
        self.pads_batches = even_batches if piece_size else self._inner.pads_batches

    def open(self, is_compared: bool, is_resumable: bool, keeps: Keeps = None) -> Reading:
        self._inner.is_checked = self.is_checked
        if self._dispatcher and isinstance(self._inner, StreamedSource):
            self._dispatcher.trusts_first_rank |= not self.is_checked
            self._inner.sums_samples = not self._dispatcher.trusts_first_rank
        keeps = None if self._dispatcher or self._piece_size else keeps
        return self._changed(self._inner.open(is_compared, is_resumable, keeps))

    @contextmanager
    def rehearsal(self) -> Iterator[Reading | None]:
        with self._inner.rehearsal() as reading:
            yield reading and self._changed(reading)

    def select(self, batch: Batch, rows: list[int]) -> Batch:
        return self._inner.select(batch, rows)

    def length(self) -> int | None:
        return self._in_pieces(super().length())

    def count(self, limit: int) -> int | None:
        reads = self.is_read_by_all or self._group.rank == 0
        return self._in_pieces(super().count(limit)) if reads else 0

    def _in_pieces(self, batches: int | None) -> int | None:
        return batches * self._group.size if batches and self._piece_size else batches

    def _changed(self, reading: Reading) -> Reading:
        def load(turns: Iterator[Turn]) -> Iterator[Loaded]:
            loaded, place = reading.load(turns), self._place
            return (
                loaded
                if place is None
                else (
                    (turn, batch if turn.idle or type(batch) is LoadFailure else place(batch))
                    for turn, batch in loaded
                )
            )

        batches = self._dispatcher.share(reading.batches) if self._dispatcher else reading.batches
        batches = self._pieces(batches, self._piece_size) if self._piece_size else batches
        return Reading(batches, load, reading.samples_ahead)

    def _pieces(self, batches: Iterable[Batch], size: int) -> Iterator[Batch]:
        places = count()
        for batch in batches:
            rows = batch.rows or 1
            for start in range(0, rows, size):
                real = list(range(start, min(start + size, rows)))
                piece = self.select(batch, padded(real, size if self.pads_batches else None))
                yield piece._replace(rows=len(real), place=next(places))
