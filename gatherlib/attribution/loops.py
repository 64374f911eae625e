"""Follows the user's loops over prepared loaders. This is gatherlib's only "current" state."""

import atexit
import logging
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import count

from gatherlib.attribution.kinds import Kind, KindHistory
from gatherlib.errors import GatherError
from gatherlib.passes.record import Pass
from gatherlib.passes.step import Step
from gatherlib.passes.turns import samples_in

_ENDED_LOOPS_KEPT = 8

now = count(1).__next__
"""A clock that only orders events."""


@dataclass(slots=True)
class _Run:
    """Steps in a row that are alike, so that the record of a long loop stays small."""

    real: int
    size: int
    filler: bool
    first_place: int
    steps: int = 1


@dataclass(eq=False)
class Loop:
    """The user's way through a pass, or through one window of it."""

    name: str
    record: Pass
    opened_at: int
    kinds: KindHistory
    step: Step | None = None
    steps: int = 0
    stepped_at: int = 0
    thread: int = 0
    runs: list[_Run] = field(default_factory=list)
    has_padding: bool = False
    has_ended: bool = False
    is_beside_another: bool = False
    """Whether it takes turns with another loop, as under `zip`."""
    was_inferred: bool = False
    """Whether a gather that named no loader was taken to be its."""
    was_used: bool = False
    """Whether some call has taken results of it, knowing which batches they are of."""
    was_gathered_whole: bool = False
    was_exhausted: bool = False
    steps_read: int = 0
    """The steps at which the user's code has looked at `loader.step`, and so knew of a filler."""
    _latest_read: int = 0
    _first_was_read: bool = False

    @property
    def is_window(self) -> bool:
        return self.name != self.record.name

    @property
    def rows_yielded(self) -> int:
        return sum(run.size * run.steps for run in self.runs)

    @property
    def whole_lengths(self) -> list[int]:
        """The rows that data of the whole loop may have. Fillers come last, and may be left out."""
        real = sum(run.size * run.steps for run in self.runs if not run.filler)
        return [self.rows_yielded, real] if self.steps_read else [self.rows_yielded]

    def real_rows(self) -> Iterator[tuple[int, slice]]:
        """Yield each real batch's place, and its real rows among all the rows yielded."""
        start = 0
        for run in self.runs:
            for step in range(run.steps):
                if not run.filler:
                    place = run.first_place + step * self.record.group.size
                    yield place, slice(start, start + run.real)
                start += run.size

    def read_step(self) -> Step:
        """Return the latest step. Raises GatherError if the user's code has been a step behind."""
        assert self.step
        is_behind = self.steps_read == self.steps - 1 > 0 and not self._first_was_read
        if self.has_ended and self.has_padding and is_behind and self._latest_read == self.steps:
            raise GatherError(
                "The loader is read one batch ahead, as Lightning reads a stream, so `loader.step` "
                "has been that of the next batch. Use gatherlib's Lightning `Trainer`, or keep "
                "`loader.step` with each batch as it is yielded."
            )
        self.steps_read += self._latest_read != self.steps
        self._latest_read, self._first_was_read = (
            self.steps,
            self._first_was_read or self.steps == 1,
        )
        return self.step

    def warn_of_filler(self) -> None:
        """Call it when nothing can take this loop's results any more."""
        group, is_known = self.record.group, self.was_used or self.steps_read
        if (
            self.has_padding
            and self.was_exhausted
            and not (is_known or self.is_window or group.rank)
        ):
            _warn_once()

    def note_gather(self, was_inferred: bool) -> None:
        self.was_used, self.was_gathered_whole = True, self.has_ended
        self.was_inferred |= was_inferred

    def end(self) -> None:
        if self.is_window and self.step and not (self.has_ended or self.step.last):
            self.kinds.skip_step()
        self.has_ended = True

    def add_step(self, step: Step) -> None:
        # A window may run on into the next pass, whose places start again.
        place = step.place
        if self.is_window:
            place = self.steps * self.record.group.size + self.record.group.rank
        self.step, self.steps = step, self.steps + 1
        self.stepped_at, self.thread = now(), threading.get_ident()
        self.has_padding |= step.round_has_padding
        self.kinds.begin_step()
        real, size = samples_in(step.rows), samples_in(step.size)
        run = self.runs[-1] if self.runs else None
        is_next = run and place == run.first_place + run.steps * self.record.group.size
        if run and is_next and run.real == real and run.size == size and run.filler == step.filler:
            run.steps += 1
        else:
            self.runs.append(_Run(real, size, step.filler, place))


@dataclass(eq=False)
class LoaderLog:
    """What is remembered of one prepared loader."""

    id: int = field(default_factory=now)
    latest_pass: Pass | None = None
    latest_loop: Loop | None = None
    logged: Counter[Kind] = field(default_factory=Counter)
    accumulators: int = 0
    """The Collectors, Sums and Means made so far."""
    unnamed: int = 0
    """Those without a name, which the ranks can tell apart only by their numbers."""
    has_lasting_accumulator: bool = False
    """Whether something needs the record of every pass."""
    passes: int = 0


class Loops:
    """The recent loops, in the order in which they last moved."""

    def __init__(self) -> None:
        self._recent: list[Loop] = []
        self.moves = 0
        """How often any loop has asked for a batch."""

    def begin(self, name: str, record: Pass, log: LoaderLog, opened_at: int) -> Loop:
        """Return a new loop, in place of its loader's last. `iter` was called `opened_at`."""
        if log.latest_loop:
            log.latest_loop.warn_of_filler()
        loop = log.latest_loop = Loop(name, record, opened_at, KindHistory(log.logged))
        others = [x for x in self._recent if x.record.loader_id != record.loader_id]
        unused = [x for x in others if x.has_ended and not x.was_used][-_ENDED_LOOPS_KEPT:]
        self._recent = [x for x in others if not x.has_ended or x in unused]
        # A nested loop is opened within one step of the outer one.
        outer, _ = self.candidates()
        loop.is_beside_another = outer is not None and outer.stepped_at > opened_at
        self._recent.append(loop)
        return loop

    def resume(self, loop: Loop) -> None:
        """Note that `loop` asks for its next batch, which sets aside the loops inside it.

        Raises GatherError if that shows two loops to be zipped, after a gather got the wrong one.
        """
        self.moves += 1
        if self._recent and self._recent[-1] is loop:
            return
        inside = self._recent[self._recent.index(loop) + 1 :] if loop in self._recent else []
        set_aside = [inner for inner in inside if not inner.has_ended]
        self._recent = [*(x for x in self._recent if x is not loop and x not in set_aside), loop]
        for inner in set_aside:
            inner.is_beside_another = True  # If it ever goes on
            # In their first step, `zip(a, tqdm(b))` looks nested, since tqdm opens `b` late.
            is_first = inner.was_inferred and inner.steps == loop.steps == 1
            if is_first and (inner.has_padding or loop.has_padding):
                raise side_by_side()

    def candidates(self) -> tuple[Loop | None, list[Loop]]:
        """Return the innermost running loop, and those that ended in its step, the latest first."""
        ended: list[Loop] = []
        for loop in reversed(self._recent):
            if not loop.has_ended:
                return loop, ended
            ended.append(loop)
        return None, ended

    def is_interleaved(self, loop: Loop) -> bool:
        return loop.is_beside_another and sum(not x.has_ended for x in self._recent) > 1

    def agree_on_padding(self) -> bool:
        """Whether a gather would keep the same rows for each of the running loops."""
        steps = [loop.step for loop in self._recent if loop.step and not loop.has_ended]
        kept = {(x.origin.group, x.filler, x.rows != x.size and x.rows) for x in steps}
        return len(kept) == 1

    def warn_of_fillers(self) -> None:
        for loop in self._recent:
            loop.warn_of_filler()

    def note_used(self, record: Pass) -> None:
        for loop in self._recent:
            loop.was_used |= loop.record is record


def side_by_side() -> GatherError:
    return GatherError(
        "Several prepared loaders are being read side by side, so it is not known whose batch "
        "a gather holds. Say which, with `loader=`."
    )


@cache
def _warn_once() -> None:
    logging.getLogger("gatherlib").warning(
        "A pass repeated some samples to keep the ranks in step, and no gather, Collector or "
        "`loader.step` has accounted for them. If your own code reduces over the ranks, it counts "
        "them twice: pass split_last=True to `prepare`."
    )


LOOPS = Loops()
atexit.register(LOOPS.warn_of_fillers)
