"""The loader that `prepare` returns."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gatherlib.attribution.loops import LoaderLog
from gatherlib.errors import ArgumentError, GatherError
from gatherlib.groups import Group
from gatherlib.loading.drawing import DrawnAhead
from gatherlib.loading.reader import LoopIterator, PassReader
from gatherlib.loading.resume import Resume
from gatherlib.loading.sources import samplers
from gatherlib.loading.sources.base import Source
from gatherlib.loading.sources.indexed import IndexedSource
from gatherlib.loading.sources.streamed import StreamedSource
from gatherlib.loading.start import Starter
from gatherlib.loading.strategies.balanced import Balanced
from gatherlib.loading.strategies.base import Strategy
from gatherlib.loading.strategies.round_robin import RoundRobin
from gatherlib.loading.strategies.sharded import Sharded
from gatherlib.loading.strategies.split_last import SplitLast
from gatherlib.passes.record import Pass
from gatherlib.passes.step import Step
from gatherlib.passes.turns import deal

T = TypeVar("T")

_log = logging.getLogger("gatherlib")


def source_for(loader: Any, group: Group, even_batches: bool) -> Source:
    cls = IndexedSource if samplers.is_indexed(loader) else StreamedSource
    return cls(loader, group, even_batches)


@dataclass(frozen=True)
class Options:
    """Those of `prepare`, then those for integrations."""

    even_batches: bool = False
    even_steps: bool = True
    sharded: bool = False
    balance: bool = False
    split_last: bool = False
    check_data: bool = True
    make_source: Callable[[Any, Group, bool], Source] = source_for
    skip_steps: int = 0
    may_start_alone: bool = False
    """Whether one rank may read without the others, where the order allows it."""


class PreparedLoader(Generic[T]):
    """This rank's share of a loader. Other attributes, such as `dataset`, are the original's."""

    def __init__(self, loader: Iterable[T], group: Group, options: Options) -> None:
        self.original, self.group, self.options, self.log = loader, group, options, LoaderLog()
        # Counted since the latest exchange, so that one rank's extra loader does no lasting harm.
        state = group.state
        state.new_loaders += 1
        name = f"loader {state.new_loaders} of those prepared after call {state.exchanges}"
        source = options.make_source(loader, group, options.even_batches)
        source.is_checked = options.check_data
        # A DistributedSampler's parts hold padding. Undoing its split is what removes that.
        self.sharded = options.sharded and not source.splitters
        self.even_batches = source.pads_batches
        self.even_steps = options.even_steps and not options.balance
        self.strategy = self._choose_strategy(source)
        self.strategy.share_lengths()
        chosen = (
            f"even_batches={self.even_batches}, even_steps={self.even_steps}, "
            f"sharded={self.sharded}, balance={options.balance}, "
            f"split_last={options.split_last}, check_data={options.check_data}"
        )
        self._starter = Starter(self.strategy, name, chosen, self.log.id)
        is_fixed = isinstance(self.strategy, RoundRobin) and samplers.has_fixed_order(loader)
        self._starts_alone = options.may_start_alone and is_fixed and source.is_read_by_all
        if group.has_unknown_peers and not samplers.has_fixed_order(loader):
            raise ArgumentError(
                "This slice of a mesh leaves out the pipeline's other stages, so they could not be "
                "given the same order. Pass the whole mesh as `group=`."
            )
        self.next_resume: Resume | None = None
        """What the next loop takes up. It serves that one pass."""
        if options.even_batches and not self.even_batches and group.rank == 0:
            _log.warning("even_batches is set to False: the loader has no batch size to pad to.")

    @property
    def step(self) -> Step:
        """The record of the batch that was yielded last. Raises GatherError before the first."""
        loop = self.log.latest_loop
        if loop is None or loop.step is None:
            raise GatherError("The loader has not yielded a batch yet. Use it inside the loop.")
        return loop.read_step()

    @property
    def remainder(self) -> int | None:
        """The real samples in the last round, over all ranks. None while that is not known."""
        if not self._running_pass() and isinstance(self.strategy, RoundRobin):
            with suppress(samplers.Uncopyable), self.strategy.source.rehearsal() as reading:
                if reading:
                    turns = deal(self.strategy.batches_to_deal(reading.batches), 0, self.group.size)
                    furthest = DrawnAhead(turns, reading.samples_ahead).draw()
                    if furthest is None or furthest.last:
                        return furthest.round_rows if furthest else 0
        record = self.log.latest_pass
        if record and record.find_last_turn and (last := record.find_last_turn()):
            return last.round_rows
        return record.remainder if record else None

    @property
    def resumable_by(self) -> str:
        """The ranks that can take up a position of this loader."""
        ranks = f"a group of {self.group.size}"
        return f"rank {self.group.rank} of {ranks}" if self.sharded else ranks

    def set_epoch(self, epoch: int) -> None:
        """Pass `epoch` on to the samplers and the data set. Every rank must call it."""
        self._starter.set_epoch(epoch, self._starts_alone)

    def steps_for(self, batches: list[int]) -> int | None:
        """Return this rank's steps, if they are known, given the batches in each rank's source."""
        steps = self.strategy.steps(batches)
        return steps and max(steps - self.options.skip_steps, 0)

    def __len__(self) -> int:
        """The steps that this rank will run. It never communicates."""
        running, resume = self._running_pass(), self.next_resume
        stored = running.stored_batches if running else len(resume.stored) if resume else 0
        lengths = self.strategy.lengths(stored)
        steps = None if lengths is None else self.steps_for(lengths)
        if steps is None:
            raise TypeError("The number of this loader's steps is not known in advance.")
        return steps

    def __bool__(self) -> bool:
        return True  # Or `if loader:` would ask for a length that streams do not have.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        found = getattr(self.original, name)
        # The original has been read ahead, so its own state would skip batches.
        return self.strategy.source.state_dict if name == "state_dict" else found

    def __iter__(self) -> LoopIterator[T]:
        return LoopIterator(self.log, self._start_loop)

    def start_pass(self, resume: Resume | None) -> PassReader:
        """Start a pass that is not a loop of the user's. Every rank must call."""
        alone = self._starts_alone and resume is None
        reader = self._starter.start(resume, self.options.skip_steps, alone)
        self.log.latest_pass, self.log.passes = reader.record, self.log.passes + 1
        return reader

    def _start_loop(self) -> tuple[str, Pass, Iterator[tuple[Step, T]]]:
        resume, self.next_resume = self.next_resume, None
        reader = self.start_pass(resume)
        return reader.record.name, reader.record, reader

    def _running_pass(self) -> Pass | None:
        loop = self.log.latest_loop
        return loop.record if loop and not loop.has_ended else None

    def _choose_strategy(self, source: Source) -> Strategy:
        options = self.options
        if options.split_last and (options.even_batches or options.balance or self.sharded):
            raise ArgumentError(
                "split_last=True cuts the batches of data that all ranks share, so it does not go "
                "with even_batches, balance or sharded."
            )
        if self.group.size > 1 and options.split_last:
            return SplitLast(self.group, source, self.even_steps)
        if self.group.size > 1 and options.balance:
            return Balanced(self.group, source, self.sharded)
        cls = Sharded if self.group.size > 1 and self.sharded else RoundRobin
        return cls(self.group, source, self.even_steps)


def prepared_in(loader: Any) -> PreparedLoader[Any] | None:
    """Return `loader` if it is prepared, or the prepared loader that an integration's holds."""
    inner = loader if isinstance(loader, PreparedLoader) else getattr(loader, "prepared", None)
    return inner if isinstance(inner, PreparedLoader) else None


def checked_loader(loader: Any) -> PreparedLoader[Any]:
    """Like `prepared_in`, but it raises ArgumentError for a loader that is not prepared."""
    prepared = prepared_in(loader)
    if prepared is None:
        name = type(loader).__name__
        raise ArgumentError(
            f"This needs the loader that `gatherlib.prepare` returned, not a {name}."
        )
    return prepared
