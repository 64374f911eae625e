"""Streams: the batches are read in order, and each rank keeps its own."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

from torch.utils.data import DataLoader, default_collate, get_worker_info

from gatherlib import engine
from gatherlib.groups import Group
from gatherlib.loading import fingerprint
from gatherlib.loading.collating import Padding, detached
from gatherlib.loading.dealing import Batch, Turn
from gatherlib.loading.source import Deal, Opened, variant
from gatherlib.payload.packing import common_rows


@dataclass
class _Recorder:
    """Wraps `collate_fn`: the one place, in a worker too, that sees a batch's samples."""

    collate: Callable[[Any], Any]
    batched: bool
    pad_to: int | None
    compared: bool = False

    def __call__(self, samples: Any) -> Batch:
        mark = fingerprint.of_value(samples) if self.compared else 0
        is_counted = self.batched and isinstance(samples, list)
        rows = len(samples) if is_counted else None  # Before `collate`, which may change its list
        collate = Padding(self.collate, self.pad_to) if rows and self.pad_to else self.collate
        batch = collate(samples)
        # Later batches are read before this one is used.
        is_fresh = self.collate is default_collate or get_worker_info()
        size = rows and max(rows, self.pad_to or 0)
        return Batch(batch if is_fresh else detached(batch), rows, size, mark)


class Streamed:
    """Any iterable of batches. With `readers`, one rank reads it and sends them to the others."""

    def __init__(self, loader: Any, even_batches: bool, readers: Group | None = None) -> None:
        self._loader, self._readers = loader, readers
        self._recorder: _Recorder | None = None
        self.pad_to: int | None = None
        if is_plain(loader):
            self.pad_to = loader.batch_size if even_batches else None
            batched = loader.batch_sampler is not None
            self._recorder = _Recorder(loader.collate_fn, batched, self.pad_to)
            self._loader = variant(loader, collate_fn=self._recorder)

    def open(self, deal: Deal) -> Opened:
        batches = self._read(deal.compared)
        turns = deal.turns(_dispatched(batches, self._readers) if self._readers else batches)

        def next_turn() -> Turn | None:
            with deal.drawing():
                return next(turns, None)

        first = next_turn()
        if first is None:
            return Opened(iter(()), None)
        furthest = first._replace(batch=first.batch._replace(content=None))
        # iter([...]) lets go of the first batch once it has been yielded.
        claimed = deal.claim(chain(iter([first]), iter(next_turn, None)))
        return Opened(((turn, turn.batch.content) for turn in claimed), furthest)

    def remainder(self, deal: Deal) -> int | None:
        return None

    def _read(self, compared: bool) -> Iterator[Batch]:
        if self._recorder:
            self._recorder.compared = compared
            for place, batch in enumerate(self._loader):
                yield batch._replace(place=place)
        else:
            is_stored = isinstance(self._loader, (list, tuple))
            for place, content in enumerate(
                self._loader if is_stored else map(detached, self._loader)
            ):
                rows = common_rows(content)
                yield Batch(content, rows, rows, compared and fingerprint.of_value(content), place)


def is_plain(loader: Any) -> bool:
    """A subclass with its own __iter__ may drop, add or reorder batches."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def _dispatched(batches: Iterator[Batch], group: Group) -> Iterable[Batch]:
    def from_first(members: Group, where: str, read: Callable[[], list[Batch]]) -> list[Batch]:
        return engine.share_result(members, engine.Call(where), read if not members.rank else list)[
            0
        ]

    for number in count():
        where = f"dispatching round {number}"

        def read_round(where: str = where) -> list[Batch]:
            return from_first(group, where, lambda: list(islice(batches, group.size)))

        dealt = from_first(group.peers, where, read_round) if group.peers else read_round()
        yield from dealt
        if len(dealt) < group.size:
            return
