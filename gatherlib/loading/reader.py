"""Hands out the batches of a pass, and keeps the record of it and of the user's loop."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gatherlib.attribution import loops
from gatherlib.attribution.loops import LOOPS, LoaderLog, Loop
from gatherlib.errors import GatherError
from gatherlib.groups import waiting
from gatherlib.loading.sources.base import Loaded, LoadFailure
from gatherlib.loading.sources.collating import ListFinder
from gatherlib.loading.sources.random_state import SharedRandom
from gatherlib.passes.record import Pass
from gatherlib.passes.step import Step

T = TypeVar("T")


class PassReader(Iterator[tuple[Step, Any]]):
    """Each batch with its step. Like a DataLoader's iterator, it goes on after a bad sample."""

    def __init__(
        self, record: Pass, turns: Iterator[Loaded], random: SharedRandom, loader: Any
    ) -> None:
        self.record, self.random, self._turns = record, random, turns
        self._lists = ListFinder(loader)
        self._failure: str | None = None

    def __next__(self) -> tuple[Step, Any]:
        if self._failure:
            raise cannot_go_on(self._failure)
        if self.record.group.state.has_announced:
            waiting.withdraw_error(self.record.group)
        try:
            for turn, batch in self._turns:
                self.record.note(turn, not turn.idle and type(batch) is not LoadFailure)
                if not turn.idle:
                    break
            else:
                turn = None
        except BaseException as error:  # A sampler or a stream has failed, and cannot go on.
            self._failure = repr(error)
            if not isinstance(error, GatherError):
                waiting.announce_error(self.record.group, error)
            raise
        if turn is None:
            self.record.end()
            raise StopIteration
        if type(batch) is LoadFailure:
            waiting.announce_error(self.record.group, batch[0])
            raise batch.pop()
        return Step(turn, self.record, self._lists.of(batch, turn.batch)), batch


class LoopIterator(Iterator[T]):
    """What a `for` statement reads. `start` is called for the first batch.

    It returns the loop's name, its pass, and each batch with its step.
    """

    def __init__(
        self, log: LoaderLog, start: Callable[[], tuple[str, Pass, Iterator[tuple[Step, T]]]]
    ) -> None:
        self._log, self._start, self._opened_at = log, start, loops.now()
        self._loop: Loop | None = None
        self._steps: Iterator[tuple[Step, T]] | None = None

    def __next__(self) -> T:
        if self._loop is None:
            start, self._start = self._start, _failed_to_start
            name, record, self._steps = start()
            self._loop = LOOPS.begin(name, record, self._log, self._opened_at)
        if self._steps is None:
            raise StopIteration
        LOOPS.resume(self._loop)
        try:
            step, batch = next(self._steps)
        except StopIteration:
            self._loop.was_exhausted = True
            self.close()
            raise
        self._loop.add_step(step)
        self._log.latest_loop = self._loop
        return batch

    def close(self) -> None:
        """End the loop, and let its workers go."""
        if self._loop:
            self._loop.end()
            self._steps = None

    # This is how Python tells an iterator of a `break`. While it is held, its loop can go on.
    __del__ = close


def cannot_go_on(cause: str) -> GatherError:
    return GatherError(
        f"This pass cannot go on after {cause}: some of its batches would be lost. Start a new "
        "pass, or catch the error inside the data set."
    )


def _failed_to_start() -> Any:
    raise cannot_go_on("the error at its start")
