"""`prepare`, and the loader that it returns."""

import copy
import logging
import weakref
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import count
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from gatherlib import engine
from gatherlib.errors import GatherError, by_rank
from gatherlib.groups import Group, GroupLike, as_group
from gatherlib.loading import loops, randomness, samplers
from gatherlib.loading.dealing import Turn, remainder_from, steps_for
from gatherlib.loading.indexed import Indexed
from gatherlib.loading.sharded import in_lockstep
from gatherlib.loading.source import Drawing, Seat, Source
from gatherlib.loading.steps import Pass, Step
from gatherlib.loading.streamed import Opaque, Streamed

T = TypeVar("T")

_log = logging.getLogger("gatherlib")
_pass_numbers = count()


def prepare(
    loader: Iterable[T],
    *,
    group: GroupLike = None,
    even_batches: bool = False,
    even_steps: bool = True,
    sharded: bool = False,
) -> "PreparedLoader[T]":
    """Deal the batches of `loader` across the ranks. `loader` itself is left as it is.

    Args:
        loader: A DataLoader, or any other iterable of batches.
        group: The ranks that share the data. By default, all of them.
        even_batches: Pad short batches to the batch size, for static shapes.
        even_steps: Give a filler to each rank that has no batch in the last round.
        sharded: Each rank's loader holds its own part of the data already.

    >>> loader = prepare(DataLoader(range(5), batch_size=2))
    >>> [(batch.tolist(), loader.step.rows) for batch in loader]
    [([0, 1], 2), ([2, 3], 2), ([4], 1)]
    """
    if not isinstance(loader, Iterable):
        raise GatherError(
            f"`prepare` needs a DataLoader or another iterable of batches, not a "
            f"{type(loader).__name__}. Wrap a data set in a DataLoader first."
        )
    if not isinstance(loader, PreparedLoader):
        return PreparedLoader(loader, as_group(group), even_batches, even_steps, sharded)
    # What was chosen the first time stays, unless this call chooses otherwise.
    before = (loader.group, loader.even_batches, loader.even_steps, loader.sharded)
    now = (
        loader.group if group is None else as_group(group),
        even_batches or loader.even_batches,
        even_steps and loader.even_steps,
        sharded or loader.sharded,
    )
    return loader if now == before else PreparedLoader(loader.original, *now)


class PreparedLoader(Generic[T]):
    """This rank's share of a loader. Other attributes, such as `dataset`, are the original's."""

    def __init__(
        self, loader: Iterable[T], group: Group, even_batches: bool, even_steps: bool, sharded: bool
    ) -> None:
        self.original, self.group, self.even_steps = loader, group, even_steps
        self._splitters = samplers.splitting_samplers(loader, group.size)
        # A DistributedSampler's parts hold padding. Undoing its split is what removes that.
        self.sharded = sharded and not self._splitters
        is_dealt = group.size > 1 and not self.sharded
        self._seat = Seat(group.rank, group.size, even_steps) if is_dealt else Seat(0, 1, False)
        self._source = _source_for(loader, even_batches, compared=is_dealt)
        self.even_batches = self._source.pad_to is not None
        if even_batches and not self.even_batches and group.rank == 0:
            _log.warning("even_batches is set to False: the loader has no batch size to pad to.")
        self.latest_loop: loops.Loop | None = None
        self._steps_follow_others = self.sharded and even_steps and group.size > 1
        if self._steps_follow_others:
            self._lengths = engine.share(group, "preparing a sharded loader", self._batch_count())

    @property
    def step(self) -> Step:
        """The record of the batch that was yielded last."""
        step = self.latest_loop.record.step if self.latest_loop else None
        if step is None:
            raise GatherError("The loader has not yielded a batch yet. Use it inside the loop.")
        return step

    @property
    def remainder(self) -> int | None:
        """The real samples in the last round, over all ranks. None while that is not known."""
        loop = self.latest_loop
        if (loop is None or loop.ended) and not self.sharded:
            with samplers.unsplit(self._splitters):
                if (upcoming := self._source.remainder(self._seat)) is not None:
                    return upcoming
        return loop.record.remainder if loop else None

    def set_epoch(self, epoch: int) -> None:
        """Pass `epoch` on to the samplers and the data set. Nothing else changes the epoch."""
        with samplers.unsplit(self._splitters):
            samplers.set_epoch(self.original, epoch)

    def __len__(self) -> int:
        """The steps that this rank will run. It never communicates."""
        batches = self._batch_count()
        if batches is None:
            raise TypeError("The loader has no length.")
        if not self._steps_follow_others:
            return steps_for(batches, *self._seat)
        if None in self._lengths or batches != self._lengths[self.group.rank]:
            raise TypeError("The lengths of the other ranks' parts are not known yet.")
        return max(length or 0 for length in self._lengths)

    def __bool__(self) -> bool:
        return True  # Or `if loader:` would ask for a length that streams do not have.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __iter__(self) -> Iterator[T]:
        return self._iterate(opened_at=loops.now())

    def _iterate(self, opened_at: int) -> Iterator[T]:
        record, turns = self._start()
        with loops.running(record, opened_at) as loop:
            self.latest_loop = loop
            for turn in turns:
                record.note(turn)
                if self.even_steps or not turn.filler:
                    record.advance(turn)
                    self.latest_loop = loop
                    loop.stepped()
                    yield turn.batch.content
            record.end()

    def _start(self) -> tuple[Pass, Iterator[Turn]]:
        """Agree on the random numbers, draw, and check that all ranks drew the same."""
        group, is_dealt = self.group, self._seat.ranks > 1
        number, drawing = self._agree_on_pass(is_dealt)
        turns, furthest = self._source.open(self._seat, drawing)
        even_steps = self.even_steps or group.size == 1
        record = Pass(weakref.ref(self), group, number, self.even_batches, even_steps)
        if is_dealt:
            self._compare_draws(number, furthest)
        if self._steps_follow_others:
            return record, in_lockstep(turns, group, number)
        if self._seat.ranks < group.size:
            return record, (turn._replace(order=0, round_rows=None) for turn in turns)
        record.remainder = remainder_from(furthest)
        if furthest and furthest.last and furthest.round_batches == group.size:
            record.in_lockstep = True
        return record, turns

    def _agree_on_pass(self, is_dealt: bool) -> tuple[int, Drawing]:
        parts = samplers.parts_of(self.original)
        attributes = [value for part in parts for value in samplers.attributes_of(part)]
        sources = randomness.sources_in(attributes) if is_dealt else []
        states = randomness.states_of(sources) if self.group.rank == 0 else []
        where = (
            f"starting a pass with even_batches={self.even_batches}, "
            f"even_steps={self.even_steps}, sharded={self.sharded} and {len(sources)} generators"
        )
        length = self._batch_count() if self._steps_follow_others else None
        offers = engine.share(self.group, where, (next(_pass_numbers), states, length))
        number, states, _ = offers[0]
        self._lengths = [length for _, _, length in offers]
        shared = randomness.SharedRandom(sources, states)

        @contextmanager
        def drawing() -> Iterator[None]:
            with shared.drawing(), samplers.unsplit(self._splitters):
                yield

        return number, drawing

    def _compare_draws(self, number: int, furthest: Turn | None) -> None:
        drawn = f"fingerprint {furthest.order:08x}" if furthest else "no batch"
        if isinstance(self._source, Indexed) and isinstance(self.dataset, Sized):
            drawn = f"a data set of {len(self.dataset)} samples, {drawn}"
        draws = engine.share(self.group, f"starting pass {number}", drawn)
        if len(set(draws)) > 1:
            raise GatherError(
                f"The ranks have drawn different batches:{by_rank(enumerate(draws))}\n"
                + engine.SHARDED_ADVICE
            )

    def _batch_count(self) -> int | None:
        """The batches that the user's loader says it has."""
        loader = self.original
        with samplers.unsplit(self._splitters):
            # A DataLoader remembers that it was asked, and later warns if a stream is longer.
            return samplers.length_of(copy.copy(loader) if type(loader) is DataLoader else loader)


def _source_for(loader: Any, even_batches: bool, compared: bool) -> Source:
    # A subclass with its own __iter__ may drop, add or reorder batches.
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return Opaque(loader, compared)
    if isinstance(loader.dataset, IterableDataset):
        return Streamed(loader, even_batches, compared)
    return Indexed(loader, even_batches)
