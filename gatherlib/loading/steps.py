"""The record of what a loader has yielded. Gathers read it, and infer nothing."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gatherlib.groups import Group
from gatherlib.loading.dealing import Turn, samples_in


@dataclass(frozen=True, slots=True)
class Step:
    """The batch that a prepared loader has yielded to this rank."""

    number: int
    """The step within the pass, from 0. It is the same on every rank."""
    place: int
    """`number * ranks + rank`: batches sorted by it are in the order of one process."""
    rows: int | None
    """Real samples: 0 on a filler, None if the loader does not do the batching."""
    size: int | None
    """Samples in the batch, repeats included."""
    filler: bool
    """Whether the batch is a repeat, whose output is dropped."""
    last: bool
    """Whether this is the last round of the pass."""
    order: int = field(repr=False, compare=False)
    origin: "Pass" = field(repr=False, compare=False)


class Run(NamedTuple):
    """Steps in a row that are alike, so that the record of a long pass stays small."""

    real: int
    size: int
    filler: bool
    steps: int


@dataclass(eq=False)
class Pass:
    """One iteration over a prepared loader, as this rank saw it."""

    loader: weakref.ref[object]
    group: Group
    number: int
    even_batches: bool
    in_lockstep: bool
    """Whether every rank is sure to run every step."""
    remainder: int | None = None
    step: Step | None = None
    order: int = 0
    complete: bool = False
    """Whether this rank has been given all of its batches."""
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

    def advance(self, turn: Turn) -> None:
        """Record the step that this rank is about to run."""
        filler, size = turn.filler, turn.batch.size
        rows = 0 if filler else turn.batch.rows
        place = turn.number * self.group.size + self.group.rank
        self.step = Step(turn.number, place, rows, size, filler, turn.last, turn.order, self)
        self.real_batches += not filler
        self.has_padding |= filler or rows != size
        shape = (samples_in(rows), samples_in(size), filler)
        earlier = self.runs.pop().steps if self.runs and self.runs[-1][:3] == shape else 0
        self.runs.append(Run(*shape, earlier + 1))

    def end(self) -> None:
        self.complete = True
        if self.step is None and self.in_lockstep:
            self.remainder = 0

    @property
    def rows_yielded(self) -> int:
        return sum(run.size * run.steps for run in self.runs)

    def real_rows(self) -> Iterator[tuple[int, slice]]:
        """For each real batch: its place, and its real rows among all the rows yielded."""
        place, start = self.group.rank, 0
        for run in self.runs:
            for _ in range(run.steps):
                if not run.filler:
                    yield place, slice(start, start + run.real)
                place, start = place + self.group.size, start + run.size
