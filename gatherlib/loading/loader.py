"""The loader that `prepare` returns."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, Generic, TypeVar

from gatherlib.errors import GatherError
from gatherlib.groups import Group
from gatherlib.loading import loops
from gatherlib.loading.dealer import Dealer
from gatherlib.loading.dealing import steps_for
from gatherlib.loading.options import Options, Replay
from gatherlib.loading.source import Loaded
from gatherlib.loading.steps import Pass, Step

T = TypeVar("T")

_log = logging.getLogger("gatherlib")


class PreparedLoader(Generic[T]):
    """This rank's share of a loader. Other attributes, such as `dataset`, are the original's."""

    def __init__(self, loader: Iterable[T], group: Group, options: Options) -> None:
        self.original, self.group, self.options = loader, group, options
        self.dealer = Dealer(loader, group, options)
        self.even_batches, self.sharded = self.dealer.even_batches, self.dealer.sharded
        self.even_steps = options.even_steps and not options.balance
        if options.even_batches and not self.even_batches and group.rank == 0:
            _log.warning("even_batches is set to False: the loader has no batch size to pad to.")
        self.latest_pass: Pass | None = None
        self.latest_loop: loops.Loop | None = None
        self.accumulators = 0
        """The Collectors and Means made so far. Their numbers tell them apart between ranks."""
        self.next_replay: Replay | None = None
        """Set by whoever takes up an earlier run. It serves one pass."""

    @property
    def step(self) -> Step:
        """The record of the batch that was yielded last."""
        if self.latest_loop is None or self.latest_loop.step is None:
            raise GatherError("The loader has not yielded a batch yet. Use it inside the loop.")
        return self.latest_loop.step

    @property
    def remainder(self) -> int | None:
        """The real samples in the last round, over all ranks. None while that is not known."""
        is_running = self.latest_loop and not self.latest_loop.ended
        upcoming = None if is_running else self.dealer.next_remainder()
        return self.latest_pass.remainder if upcoming is None and self.latest_pass else upcoming

    def set_epoch(self, epoch: int) -> None:
        """Pass `epoch` on to the samplers and the data set. Every rank must call it."""
        self.dealer.set_epoch(epoch)

    def __len__(self) -> int:
        """The steps that this rank will run. It never communicates."""
        dealer = self.dealer
        batches = dealer.batch_count()
        if batches is None or dealer.balances:
            raise TypeError("The number of this loader's steps is not known in advance.")
        replay, loop = self._replay(), self.latest_loop
        stored = len(replay.done) if replay else 0
        if loop and not loop.ended:
            stored = loop.record.stored_batches
        if stored and self.sharded:
            raise TypeError("The batches that are left of the other ranks' parts are not known.")
        batches = max(batches - stored, 0)
        if not dealer.follows_others:
            steps = steps_for(batches, *dealer.seat)
        elif None in dealer.lengths or batches != dealer.lengths[self.group.rank]:
            raise TypeError("The lengths of the other ranks' parts are not known yet.")
        else:
            steps = max(length or 0 for length in dealer.lengths)
        return max(steps - self.options.skip_steps, 0)

    def __bool__(self) -> bool:
        return True  # Or `if loader:` would ask for a length that streams do not have.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __iter__(self) -> Iterator[T]:
        return self._iterate(opened_at=loops.now())

    def start(self, replay: Replay | None) -> tuple[Pass, Generator[tuple[Step, T], None, None]]:
        """Start a pass that is not a loop of the user's: its batches come with their steps."""
        record, turns = self.dealer.start(self, replay)
        self.latest_pass = record
        return record, self._steps(record, turns)

    def _steps(
        self, record: Pass, turns: Iterator[Loaded]
    ) -> Generator[tuple[Step, T], None, None]:
        finish = self.options.finish
        for turn, batch in turns:
            record.note(turn)
            if not turn.idle:
                yield record.advance(turn), finish(batch) if finish else batch
        record.end()

    def _replay(self) -> Replay | None:
        replay = self.next_replay
        return None if replay and replay.on_start and not replay.on_start() else replay

    def _iterate(self, opened_at: int) -> Iterator[T]:
        replay, self.next_replay = self._replay(), None
        record, steps = self.start(replay)
        with closing(steps), loops.running(record, opened_at) as loop:
            self.latest_loop = loop
            for step, batch in steps:
                loop.advance(step)
                self.latest_loop = loop
                yield batch


def prepared_in(loader: Any) -> PreparedLoader[Any] | None:
    """`loader` if it is prepared, or the prepared loader that an integration's holds."""
    inner = loader if isinstance(loader, PreparedLoader) else getattr(loader, "prepared", None)
    return inner if isinstance(inner, PreparedLoader) else None
