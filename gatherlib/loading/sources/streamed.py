"""Streams: the batches are read in order, and each rank keeps its own."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from gatherlib.groups import Group
from gatherlib.loading.sources import fingerprint, samplers
from gatherlib.loading.sources.base import Keeps, Loaded, Reading, Source
from gatherlib.loading.sources.copying import clone_loader, copy_batch
from gatherlib.loading.sources.random_state import draw_seed
from gatherlib.loading.sources.recording import Recorder, Uncollated
from gatherlib.passes.turns import Batch, Turn
from gatherlib.payload.rows import common_rows


class StreamedSource(Source):
    """Any iterable of batches."""

    sums_samples = False
    """Whether to fill in `Batch.sample_sum`."""

    def __init__(self, loader: Any, group: Group, even_batches: bool) -> None:
        super().__init__(loader, group)
        self._recorder: Recorder | None = None
        if samplers.is_stock(loader):
            pad_to = loader.batch_size if even_batches else None
            self._recorder = Recorder(loader.collate_fn, loader.batch_sampler is not None, pad_to)
            self._recorded = clone_loader(loader, collate_fn=self._recorder)
            self.pads_batches = bool(pad_to)
        # What has been read ahead, and not yet yielded on any rank
        self._ahead: deque[tuple[Batch | None, Any]] = deque()
        self._left_over: deque[Batch] = deque()
        self._state: Any = None

    def open(self, is_compared: bool, is_resumable: bool, keeps: Keeps = None) -> Reading:
        self._left_over.extendleft(batch for batch, _ in reversed(self._ahead) if batch)
        ahead = self._ahead = deque()
        self._state = None
        is_iterator, has_state = _goes_on(self.loader), hasattr(self.loader, "state_dict")

        def batches() -> Iterator[Batch]:
            for place, batch in enumerate(self._read(is_compared, is_resumable, keeps)):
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
                if type(turn.batch.content) is Uncollated and not turn.idle:
                    batch = turn.batch.content.collate()._replace(place=turn.batch.place)
                    turn = turn._replace(batch=batch)
                yield turn, turn.batch.content
            self._state = None

        return Reading(batches(), load)

    def state_dict(self) -> Any:
        return super().state_dict() if self._state is None else self._state

    def _read(self, is_compared: bool, is_resumable: bool, keeps: Keeps) -> Iterator[Batch]:
        while self._left_over:
            yield self._left_over.popleft()
        if self._recorder:
            if self.loader.persistent_workers:  # They keep the first pass's recorder for all.
                is_compared = is_resumable = True
            mark: Any = fingerprint.of_value if is_resumable else fingerprint.of_samples
            keeps = None if self.loader.num_workers else keeps
            self._recorder.begin(mark if is_compared else None, self.sums_samples, keeps)
            yield from (
                map(self._recorder, _lists(self.loader))
                if _is_simple(self.loader)
                else self._recorded
            )
            return
        is_stored = isinstance(self.loader, (list, tuple))
        for content in self.loader if is_stored else map(copy_batch, self.loader):
            rows = common_rows(content)
            mark = is_compared and fingerprint.of_value(content)
            yield Batch(content, rows, rows, mark, 0, mark)


def _is_simple(loader: Any) -> bool:
    """Whether all that it does is to cut a stream into lists, which `_lists` does faster."""
    is_here = type(loader) is DataLoader and not (loader.num_workers or loader.pin_memory)
    is_stream = isinstance(loader.dataset, IterableDataset)
    return (
        is_here
        and is_stream
        and bool(loader.batch_size)
        and not isinstance(loader.dataset, IterDataPipe)
    )


def _lists(loader: DataLoader[Any]) -> Iterator[list[Any]]:
    draw_seed(loader.generator)  # As DataLoader does
    samples, size = samplers.started(loader.dataset), loader.batch_size
    while len(batch := list(islice(samples, size))) == size:
        yield batch
    if batch and not loader.drop_last:
        yield batch


def _goes_on(loader: Any) -> bool:
    """Whether a new loop takes up where the last was left. A class of a user's may start anew."""
    is_builtin = not isinstance(type(loader).__iter__, FunctionType)
    return isinstance(loader, Iterator) and (
        is_builtin or type(loader).__module__.startswith("torch.")
    )
