"""Streams: the batches are read in order, and each rank keeps its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate, get_worker_info

from gatherlib.groups import Group
from gatherlib.loading.sources import fingerprint, samplers
from gatherlib.loading.sources.base import Loaded, Reading, Source
from gatherlib.loading.sources.copying import clone_loader, copy_batch
from gatherlib.loading.sources.padding import PaddingCollate
from gatherlib.passes.turns import Batch, Turn
from gatherlib.payload.rows import common_rows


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
        pad_to = rows and self.pad_to
        batch = PaddingCollate(self.collate, pad_to)(samples) if pad_to else self.collate(samples)
        # Later batches are read before this one is used.
        is_fresh = self.collate is default_collate or get_worker_info()
        size = rows and max(rows, self.pad_to or 0)
        return Batch(batch if is_fresh else copy_batch(batch), rows, size, mark)


class StreamedSource(Source):
    """Any iterable of batches."""

    def __init__(self, loader: Any, group: Group, even_batches: bool) -> None:
        super().__init__(loader, group)
        self._recorder: _Recorder | None = None
        if samplers.is_stock(loader):
            pad_to = loader.batch_size if even_batches else None
            self._recorder = _Recorder(loader.collate_fn, loader.batch_sampler is not None, pad_to)
            self._recorded = clone_loader(loader, collate_fn=self._recorder)
            self.pads_batches = bool(pad_to)

    def open(self, is_compared: bool, is_resumable: bool) -> Reading:
        return Reading(self._batches(is_compared), _already_loaded)

    def _batches(self, is_compared: bool) -> Iterator[Batch]:
        if self._recorder:
            self._recorder.compared = is_compared
            for place, batch in enumerate(self._recorded):
                yield batch._replace(place=place)
            return
        is_stored = isinstance(self.loader, (list, tuple))
        for place, content in enumerate(self.loader if is_stored else map(copy_batch, self.loader)):
            rows = common_rows(content)
            yield Batch(content, rows, rows, is_compared and fingerprint.of_value(content), place)


def _already_loaded(turns: Iterator[Turn]) -> Iterator[Loaded]:
    return ((turn, turn.batch.content) for turn in turns)
