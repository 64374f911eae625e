"""The record of one pass. Gathers read it, and infer nothing."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gatherlib.errors import GatherError
from gatherlib.groups import Group
from gatherlib.passes.turns import Turn


@dataclass(eq=False)
class Pass:
    """One iteration over a prepared loader, as this rank sees it.

    Only `loading.reader.PassReader` writes to it, through `note` and `end`.
    """

    name: str
    """The same on every rank."""
    loader_id: int
    group: Group
    even_batches: bool = False
    in_lockstep: bool = True
    """Whether every rank is sure to run every step."""
    random_at_start: list[Any] = field(default_factory=list)
    seed: int = 0
    resume: object = None
    """What it was started with, so that whoever asked for the pass can know it."""
    stored_batches: int = 0
    """Those that a resumed Collector has, and that are skipped."""
    last_turn: Turn | None = None
    """This rank's turn in the last round, once that is drawn."""
    find_last_turn: Callable[[], Turn | None] | None = None
    """Draws that turn, if the pass is drawn only as far as is needed."""
    deferred_checks: list[Callable[[], None]] = field(default_factory=list)
    """Collective checks that the start of the pass has left to its first gather."""

    fingerprint: int = 0
    fingerprints: "array[int]" = field(default_factory=lambda: array("I"))
    """After each round so far, as long as the rest of the pass has not been drawn and compared."""
    steps: int = 0
    real_batches: int = 0
    is_complete: bool = False
    """Whether this rank has been given all of its batches."""

    def note(self, turn: Turn, is_yielded: bool) -> None:
        """Record a round, whether or not this rank runs a step in it."""
        self.steps += is_yielded
        self.real_batches += is_yielded and not turn.filler
        if self.last_turn is None:
            self.fingerprints.append(turn.pass_fingerprint)
        if turn.last:
            self.last_turn = turn._replace(batch=turn.batch._replace(content=None))
        elif (last := self.last_turn) and last.idle and last.number == turn.number + 1:
            turn = last  # This rank sits it out, so the loop may never ask for it.
        self.fingerprint, self.is_complete = turn.pass_fingerprint, turn.last

    def end(self) -> None:
        self.is_complete, self.find_last_turn = True, None

    @property
    def remainder(self) -> int | None:
        """The real samples in the last round over all ranks, once that is known."""
        if self.last_turn:
            return self.last_turn.round_rows
        return 0 if self.is_complete and self.in_lockstep else None

    @property
    def batches(self) -> int | None:
        """The batches of all ranks, with the stored ones, once that is known."""
        dealt = self.last_turn.batches_dealt if self.last_turn else None
        return None if dealt is None else self.stored_batches + dealt

    def run_deferred_checks(self) -> None:
        """Every rank must call it before it gathers anything of this pass."""
        while self.deferred_checks:
            self.deferred_checks[0]()
            del self.deferred_checks[0]

    def check_lockstep(self) -> None:
        """Refuse a gather from the first step on: at the last, some ranks would not be told."""
        if not self.in_lockstep:
            raise GatherError(
                "Some ranks may run fewer steps of this loop than others, and miss a gather. That "
                "comes with even_steps=False, balance=True, or Accelerate's even_batches=False. "
                "Use a `Collector` or a `Mean`, or leave that option out."
            )

    def check_nothing_skipped(self) -> None:
        if self.stored_batches:
            raise GatherError(
                f"This pass skips {self.stored_batches} batches that a folder has, so any other "
                "result of it would be partial. Keep these values in a `Sums` or `Collector` with "
                "a folder too. For a gather of one step alone, pass `step=loader.step`."
            )
