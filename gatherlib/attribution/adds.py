"""Checks that a `Collector`, `Sums` or `Mean` has seen each real batch of one pass, once."""

import logging

from gatherlib.attribution import rule
from gatherlib.attribution.loops import LOOPS, LoaderLog
from gatherlib.errors import GatherError
from gatherlib.passes.record import Pass
from gatherlib.passes.step import Step

_PER_KEY = "For a mean per key, use one Mean with `by=`. To skip a batch, add a count of 0."

_log = logging.getLogger("gatherlib")


class AddTracker:
    """One for each Collector, Sums or Mean. `owner` is that word, for messages."""

    def __init__(
        self, owner: str, name: str | None, log: LoaderLog, is_resumable: bool, once: bool
    ) -> None:
        self._owner, self._loader_log, self._is_resumable, self._once = (
            owner,
            log,
            is_resumable,
            once,
        )
        log.accumulators += 1
        log.unnamed += name is None
        self._title = (
            f"{owner} {name!r}"
            if name is not None
            else f"{owner} without a name (the loader's no. {log.unnamed})"
        )
        self._adds, self._skipped_first, self._saw_filler = 0, False, False
        self._record: Pass | None = None
        self._latest_step = -1
        self._real_batches = 0
        self._fault: str | None = None

    def admit(self, step: Step | None) -> Step | None:
        """The step that an `add` is for, or None to skip it. Call `enter` once it is kept."""
        if step is None:
            step = rule.latest_step(rule.latest_loop(self._loader_log))
            self._adds += 1
            self._skipped_first |= self._record is None and step.origin.steps > 1
            self._check_first(step)
        else:
            rule.named_step(step, self._loader_log)
        if self._record is None and not self._is_resumable:
            step.origin.check_nothing_skipped()
        if self._record not in (None, step.origin):
            raise GatherError(
                f"This {self._owner} holds an earlier pass over the loader. Make a new one for "
                "each pass."
            )
        if self._once and step.number <= self._latest_step:
            # This may happen on one rank alone. The closing call can tell them all.
            if self._fault is None:
                self._fault = (
                    f"This {self._owner} was given step {step.number} twice, or out of order. Call "
                    "`add` once for each batch, with all of that batch's data. If batches are "
                    "read ahead, pass each one's `loader.step` as `step=`."
                )
                _log.error("%s It will refuse to give a result.", self._fault)
            return None
        return step

    def _check_first(self, step: Step) -> None:
        # A wrong place would be on disk before the end of the pass showed the mistake.
        if (
            self._once
            and self._is_resumable
            and self._record is None
            and step.origin.real_batches > 1
        ):
            raise GatherError(
                f"This {self._owner} was not given the first batch, so batches may be read ahead. "
                "Pass each one's `loader.step` as `step=`."
            )

    def enter(self, step: Step) -> None:
        """Count the batch of `step` as added."""
        if self._record is None:
            LOOPS.note_used(step.origin)
        self._record, self._latest_step = step.origin, step.number
        self._real_batches += not step.filler
        self._saw_filler |= step.filler

    def title(self) -> str:
        """Return its name, for the ranks to compare."""
        return f"the {self._title}, for {self.record().name}"

    def check_complete(self, partial: bool) -> None:
        """Raise GatherError unless this rank has added each of its batches once."""
        record = self.record()
        if not self._is_resumable:
            record.check_nothing_skipped()
        if partial:
            return
        if self._fault:
            raise GatherError(f"{self._fault} `partial=True` gives each batch's first data.")
        if not record.is_complete:
            raise GatherError(
                f"The pass has not ended, so this {self._owner} holds only a part of it. Finish "
                "the loop, or pass `partial=True` to get that part."
            )
        # Any number of adds may be right, but these are those of a loop that reads ahead.
        if (
            self._skipped_first
            and self._saw_filler
            and not self._once
            and not self._adds % record.steps
        ):
            raise GatherError(
                f"This {self._owner} got nothing at the first step, yet one `add` for each step, "
                "so batches may have been read ahead. Pass each one's `loader.step` as `step=`."
            )
        if self._once and self._real_batches != record.real_batches:
            raise GatherError(
                f"This {self._owner} was given {self._real_batches} of this rank's "
                f"{record.real_batches} batches. Call `add` for every batch. "
                + (_PER_KEY if self._owner == "Mean" else "`partial=True` gives those that it has.")
            )

    def record(self) -> Pass:
        """Return the pass. A rank that had no batch has added nothing, and takes the latest."""
        record = self._record or self._loader_log.latest_pass
        if record is None:
            raise GatherError("This loader has not been read yet. Make this call after its loop.")
        return record
