"""The arithmetic of steps and epochs, which the loop, the scheduler and the command line share."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypeAlias, get_args

from gatherlib.errors import ArgumentError
from gatherlib.passes.turns import steps_for

Tail: TypeAlias = Literal["flush", "carry", "drop"]


@dataclass(frozen=True)
class Schedule:
    """How batches are grouped into optimizer steps, and for how long."""

    steps: int
    epochs: int | None
    max_steps: int | None
    tail: Tail

    def __post_init__(self) -> None:
        check_count("The number of accumulation steps", self.steps)
        for name in ("epochs", "max_steps"):
            if getattr(self, name) is not None:
                check_count(f"`{name}`", getattr(self, name), least=0)
        if self.tail not in get_args(Tail):
            raise ArgumentError(f"`tail` must be 'flush', 'carry' or 'drop', not {self.tail!r}.")

    @property
    def epoch_limit(self) -> int | None:
        """One epoch unless told otherwise. `max_steps` alone runs as many as it needs."""
        return 1 if self.epochs is None and self.max_steps is None else self.epochs

    def never_ends(self, batches: int) -> ArgumentError:
        return ArgumentError(
            f"An epoch of {batches} batches makes no step, so max_steps={self.max_steps} would "
            "never be reached. Is the data empty, or shorter than a window with tail='drop'?"
        )


@dataclass(frozen=True)
class StepPlan:
    """What `accumulate` will yield, if every epoch is as long as this one."""

    batches_per_epoch: int
    """On each rank, fillers included."""
    steps_per_epoch: int
    """With tail="carry", those that end within the first epoch."""
    total_steps: int
    last_window: int
    """The batches on each rank in the run's last step."""
    fillers: int | None
    """The batches that are padding, per epoch over all ranks. None if that is not known."""


def plan(schedule: Schedule, batches: int, fillers: int | None) -> StepPlan:
    """The plan for `batches` on each rank in each epoch."""
    steps, epochs, limit = schedule.steps, schedule.epoch_limit, schedule.max_steps
    full, rest = divmod(batches, steps)
    per_epoch = full + bool(rest and (schedule.tail == "flush" or _flushes_carry(schedule)))
    if epochs is None:
        if limit and not (batches if schedule.tail == "carry" else per_epoch):
            raise schedule.never_ends(batches)
        whole = None
    else:
        whole = -(-batches * epochs // steps) if schedule.tail == "carry" else per_epoch * epochs
    total = min(count for count in (whole, limit) if count is not None)
    last = steps if total else 0
    if total and schedule.tail == "flush" and total % per_epoch == 0:
        last = rest or steps
    elif total and schedule.tail == "carry" and epochs and total == whole:
        last = batches * epochs % steps or steps
    return StepPlan(batches, per_epoch, total, last, fillers)


def plan_samples(
    samples: int,
    steps: int = 1,
    *,
    batch_size: int = 1,
    ranks: int = 1,
    drop_last: bool = False,
    epochs: int | None = None,
    max_steps: int | None = None,
    tail: Tail = "flush",
) -> StepPlan:
    """The plan for a number of samples. `batch_size` is per rank.

    >>> plan_samples(9, 2, batch_size=2, epochs=3)
    StepPlan(batches_per_epoch=5, steps_per_epoch=3, total_steps=9, last_window=1, fillers=0)
    """
    check_count("The number of samples", samples, least=0)
    check_count("The batch size", batch_size)
    check_count("The number of ranks", ranks)
    batches = samples // batch_size if drop_last else -(-samples // batch_size)
    per_rank = steps_for(batches, 0, ranks, even_steps=True)
    return plan(Schedule(steps, epochs, max_steps, tail), per_rank, per_rank * ranks - batches)


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _flushes_carry(schedule: Schedule) -> bool:
    return schedule.tail == "carry" and schedule.epoch_limit == 1
