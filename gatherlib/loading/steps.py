"""The record of what a loader has yielded. Gathers read it, and infer nothing."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gatherlib.errors import GatherError
from gatherlib.groups import Group
from gatherlib.loading.dealing import Turn, samples_in
from gatherlib.loading.randomness import SharedRandom


class Step(NamedTuple):
    """The batch that a prepared loader has yielded to this rank."""

    number: int
    """The step within the pass, from 0. It is the same on every rank."""
    place: int
    """Batches sorted by it are in the order of one process."""
    rows: int | None
    """Real samples: 0 on a filler, None if the loader does not do the batching."""
    size: int | None
    """Samples in the batch, repeats included."""
    filler: bool
    """Whether the batch is a repeat, whose output is dropped."""
    last: bool
    """Whether this is the last round of the pass."""
    order: int
    fingerprint: int
    origin: "Pass"

    def __repr__(self) -> str:
        return f"Step({', '.join(map('{}={}'.format, self._fields, self[:6]))})"

    @property
    def is_own_last(self) -> bool:
        """Like `last`, but also on a rank that is known to sit the last round out."""
        idle = self.origin.idle_last_round
        return self.last or (idle is not None and idle.number == self.number + 1)


@dataclass(slots=True)
class Run:
    """Steps in a row that are alike, so that the record of a long pass stays small."""

    real: int
    size: int
    filler: bool
    first_place: int
    steps: int


@dataclass(eq=False)
class Pass:
    """One iteration over a prepared loader, as this rank saw it."""

    loader: weakref.ref[Any]
    group: Group
    name: str
    """The same on every rank."""
    even_batches: bool
    in_lockstep: bool
    """Whether every rank is sure to run every step."""
    refusal: str | None = None
    """Why the results cannot be those of one process, if they cannot."""
    random_at_start: list[Any] = field(default_factory=list)
    shared_random: SharedRandom | None = None
    batches: int | None = None
    """Over all ranks, once that is known."""
    stored_batches: int = 0
    """Those that a resumed Collector has, and that are skipped."""
    remainder: int | None = None
    idle_last_round: Turn | None = None
    order: int = 0
    complete: bool = False
    """Whether this rank has been given all of its batches."""
    steps: int = 0
    real_batches: int = 0
    has_padding: bool = False
    runs: list[Run] = field(default_factory=list)
    gathered_whole: bool = False
    claimed: bool = False
    """Whether some call has taken results of this pass, knowing which batches they are of."""

    def note(self, turn: Turn) -> None:
        """Record a round, whether or not this rank runs a step in it."""
        self.order = turn.order
        if turn.last:
            self.complete, self.remainder = True, turn.round_rows

    def advance(self, turn: Turn) -> Step:
        """Record the step that this rank is about to run."""
        _, rows, size, fingerprint, place, _ = turn.batch
        if turn.filler:
            rows, place = 0, turn.number * self.group.size + self.group.rank
        step = Step(
            turn.number, place, rows, size, turn.filler, turn.last, turn.order, fingerprint, self
        )
        self.include(step, place)
        if self.idle_last_round and step.is_own_last:  # The loop may never ask for more.
            self.note(self.idle_last_round)
        return step

    def include(self, step: Step, place: int) -> None:
        _, _, rows, size, filler, *_ = step
        self.steps += 1
        self.real_batches += not filler
        self.has_padding |= filler or rows != size
        if size is None:
            rows, size = samples_in(rows), 1
        if self.runs:
            run = self.runs[-1]
            is_next = place == run.first_place + run.steps * self.group.size
            if is_next and run.real == rows and run.size == size and run.filler == filler:
                run.steps += 1
                return
        self.runs.append(Run(rows or 0, size, filler, place, 1))

    def check_exact(self) -> None:
        if self.refusal:
            raise GatherError(self.refusal)

    def check_nothing_skipped(self) -> None:
        if self.stored_batches:
            raise GatherError(
                f"This pass skips {self.stored_batches} batches that a Collector has in its "
                "folder, so any other result of it would be partial. Add these values to that "
                "Collector, and reduce them after `gather`."
            )

    def end(self) -> None:
        self.complete = True
        if not self.steps and self.in_lockstep and self.remainder is None:
            self.remainder = 0

    @property
    def rows_yielded(self) -> int:
        return sum(run.size * run.steps for run in self.runs)

    def real_rows(self) -> Iterator[tuple[int, slice]]:
        """For each real batch: its place, and its real rows among all the rows yielded."""
        start = 0
        for run in self.runs:
            for step in range(run.steps):
                if not run.filler:
                    yield run.first_place + step * self.group.size, slice(start, start + run.real)
                start += run.size
