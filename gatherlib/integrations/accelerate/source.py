"""A source that reads, cuts and places batches as Accelerate does."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

from gatherlib.exchange import engine
from gatherlib.groups import Group
from gatherlib.integrations.accelerate.recutting import Recutter
from gatherlib.loading.loader import source_for
from gatherlib.loading.sources.base import Loaded, LoadFailure, Reading, Source
from gatherlib.loading.sources.streamed import StreamedSource
from gatherlib.passes.turns import Batch, Turn


class AcceleratedSource(Source):
    """With `dispatch`, the first rank reads for all. `finish` is applied to each loaded batch."""

    def __init__(
        self,
        loader: Any,
        group: Group,
        even_batches: bool,
        dispatch: bool,
        recut: Recutter | None,
        finish: Callable[[Any], Any],
    ) -> None:
        super().__init__(loader, group)
        self._inner = (StreamedSource if dispatch else source_for)(loader, group, even_batches)
        self._group, self._recut, self._finish = group, recut, finish
        self.is_read_by_all = not dispatch
        self.pads_batches = self._inner.pads_batches or bool(recut and recut.pads)

    def open(self, is_compared: bool, is_resumable: bool) -> Reading:
        return self._changed(self._inner.open(is_compared, is_resumable))

    @contextmanager
    def rehearsal(self) -> Iterator[Reading | None]:
        with self._inner.rehearsal() as reading:
            yield reading and self._changed(reading)

    def length(self) -> int | None:
        return self._recounted(super().length())

    def count(self, limit: int) -> int | None:
        reads = self.is_read_by_all or self._group.rank == 0
        return self._recounted(super().count(limit)) if reads else 0

    def _recounted(self, batches: int | None) -> int | None:
        return self._recut.count(batches) if self._recut and batches else batches

    def _changed(self, reading: Reading) -> Reading:
        def load(turns: Iterator[Turn]) -> Iterator[Loaded]:
            return (
                (turn, batch if turn.idle or type(batch) is LoadFailure else self._finish(batch))
                for turn, batch in reading.load(turns)
            )

        refusals: list[str] = []
        batches = reading.batches if self.is_read_by_all else self._dispatched(reading.batches)
        batches = self._recut(batches, refusals) if self._recut else batches
        return Reading(batches, load, reading.samples_ahead, refusals)

    def _dispatched(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        group, unread = self._group, iter(batches)
        readers = [group, group.peers] if group.peers else [group]
        for number in count():
            where = f"dispatching round {number}"
            dealt = engine.from_first(readers, where, lambda: list(islice(unread, group.size)))
            yield from dealt
            if len(dealt) < group.size:
                return
