"""Streams: every rank reads all the batches, and keeps its own."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader

from gatherlib.loading import fingerprint
from gatherlib.loading.dealing import Batch, Turn, deal, padded
from gatherlib.loading.source import Drawing, Opened, Seat, variant


@dataclass
class _Recorder:
    """Wraps `collate_fn`: the one place, in a worker too, that sees a batch's samples."""

    collate: Callable[[Any], Any]
    batched: bool
    pad_to: int | None
    compared: bool

    def __call__(self, samples: Any) -> Batch:
        mark = fingerprint.of_value(samples) if self.compared else 0
        if not self.batched:
            return Batch(self.collate(samples), None, None, mark)
        full = padded(samples, self.pad_to)
        rows, size = len(samples), len(full)  # Before `collate`, which may change its list
        return Batch(self.collate(full), rows, size, mark)


class Streamed:
    """A DataLoader over an IterableDataset. `compared` says that ranks must get one stream."""

    def __init__(self, loader: DataLoader[Any], even_batches: bool, compared: bool) -> None:
        self.pad_to = loader.batch_size if even_batches else None
        batched = loader.batch_size is not None
        recorder = _Recorder(loader.collate_fn, batched, self.pad_to, compared)
        self._batches = variant(loader, collate_fn=recorder)

    def open(self, seat: Seat, drawing: Drawing) -> Opened:
        return _open(self._batches, seat, drawing)

    def remainder(self, seat: Seat) -> int | None:
        return None


class Opaque:
    """Any other iterable of batches. Its samples cannot be seen, so they are not counted."""

    pad_to: int | None = None

    def __init__(self, batches: Iterable[Any], compared: bool) -> None:
        self._batches, self._compared = batches, compared

    def open(self, seat: Seat, drawing: Drawing) -> Opened:
        def recorded() -> Iterator[Batch]:
            for batch in self._batches:
                yield Batch(batch, None, None, fingerprint.of_value(batch) if self._compared else 0)

        return _open(recorded(), seat, drawing)

    def remainder(self, seat: Seat) -> int | None:
        return None


def _open(batches: Iterable[Batch], seat: Seat, drawing: Drawing) -> Opened:
    turns = deal(batches, seat.rank, seat.ranks)

    def next_turn() -> Turn | None:
        with drawing():
            return next(turns, None)

    first = next_turn()
    if first is None:
        return Opened(iter(()), None)
    # iter([...]) lets go of the first batch once it has been yielded.
    furthest = first._replace(batch=first.batch._replace(content=None))
    return Opened(chain(iter([first]), iter(next_turn, None)), furthest)
