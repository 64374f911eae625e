"""Streams: the batches are read in order, and each rank keeps its own."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch.utils.data import default_collate, get_worker_info

from gatherlib.groups import Group
from gatherlib.loading.sources import fingerprint, samplers
from gatherlib.loading.sources.base import Loaded, Reading, Source
from gatherlib.loading.sources.collating import CountingCollate, Shortened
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
    summed: bool = False

    def __call__(self, samples: Any) -> Batch:
        mark = fingerprint.of_value(samples) if self.compared else 0
        is_counted = self.batched and isinstance(samples, list)
        total = (
            sum(map(fingerprint.of_value, samples if is_counted else [samples]))
            if self.summed
            else 0
        )
        rows = len(samples) if is_counted else None  # Before `collate`, which may change its list
        size: int | None
        if rows and self.pad_to:
            batch, size = PaddingCollate(self.collate, self.pad_to)(samples), max(rows, self.pad_to)
        elif rows and self.collate not in (default_collate, list):
            batch = CountingCollate(self.collate)(samples)
            batch, rows = batch if type(batch) is Shortened else (batch, rows)
            size = rows
        else:
            batch, size = self.collate(samples), rows
        # Later batches are read before this one is used.
        is_fresh = self.collate is default_collate or get_worker_info()
        return Batch(batch if is_fresh else copy_batch(batch), rows, size, mark, 0, total)


class StreamedSource(Source):
    """Any iterable of batches."""

    sums_samples = False
    """Whether to fill in `Batch.sample_sum`."""

    def __init__(self, loader: Any, group: Group, even_batches: bool) -> None:
        super().__init__(loader, group)
        self._recorder: _Recorder | None = None
        if samplers.is_stock(loader):
            pad_to = loader.batch_size if even_batches else None
            self._recorder = _Recorder(loader.collate_fn, loader.batch_sampler is not None, pad_to)
            self._recorded = clone_loader(loader, collate_fn=self._recorder)
            self.pads_batches = bool(pad_to)
        # What has been read ahead, and not yet yielded on any rank
        self._ahead: deque[tuple[Batch | None, Any]] = deque()
        self._left_over: deque[Batch] = deque()
        self._state: Any = None

    def open(self, is_compared: bool, is_resumable: bool) -> Reading:
        self._left_over.extendleft(batch for batch, _ in reversed(self._ahead) if batch)
        ahead = self._ahead = deque()
        self._state = None
        is_iterator, has_state = _goes_on(self.loader), hasattr(self.loader, "state_dict")

        def batches() -> Iterator[Batch]:
            for place, batch in enumerate(self._read(is_compared)):
                batch = batch._replace(place=place)
                if is_iterator or has_state:
                    state = self.loader.state_dict() if has_state else None
                    ahead.append((batch if is_iterator else None, state))
                yield batch

        def load(turns: Iterator[Turn]) -> Iterator[Loaded]:
            used = 0
            for turn in turns:
                while ahead and used < (turn.batches_dealt or 0):
                    used, self._state = used + 1, ahead.popleft()[1]
                yield turn, turn.batch.content
            self._state = None

        return Reading(batches(), load)

    def state_dict(self) -> Any:
        return super().state_dict() if self._state is None else self._state

    def _read(self, is_compared: bool) -> Iterator[Batch]:
        while self._left_over:
            yield self._left_over.popleft()
        if self._recorder:
            self._recorder.compared, self._recorder.summed = is_compared, self.sums_samples
            yield from self._recorded
            return
        is_stored = isinstance(self.loader, (list, tuple))
        for content in self.loader if is_stored else map(copy_batch, self.loader):
            rows = common_rows(content)
            mark = is_compared and fingerprint.of_value(content)
            yield Batch(content, rows, rows, mark, 0, mark)


def _goes_on(loader: Any) -> bool:
    """Whether a new loop takes up where the last was left. A class of a user's may start anew."""
    is_builtin = not isinstance(type(loader).__iter__, FunctionType)
    return isinstance(loader, Iterator) and (
        is_builtin or type(loader).__module__.startswith("torch.")
    )
