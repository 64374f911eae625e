"""`count_batches` and `plan_steps`: the length of an epoch, before the run."""

from collections.abc import Callable, Iterable
from functools import partial
from numbers import Integral
from typing import Any

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.exchange import engine
from gatherlib.loading.loader import prepared_in
from gatherlib.loading.sources.counting import count_up_to
from gatherlib.planning.steps import Schedule, StepPlan, Tail, check_count, plan, plan_samples

DEFAULT_LIMIT = 1_000_000


def count_batches(loader: Iterable[Any], *, limit: int = DEFAULT_LIMIT) -> int:
    """The batches that a loop over `loader` gets on this rank, fillers included.

    A stream is read to its end, whatever its `__len__` says, and is refused if it has more than
    `limit` batches. For a prepared loader, every rank must call.

    >>> count_batches([[1, 2], [3]])
    2
    """
    return _count(loader, limit)[0]


def plan_steps(
    loader: Iterable[Any] | int,
    steps: int = 1,
    *,
    epochs: int | None = None,
    max_steps: int | None = None,
    batches_per_epoch: int | None = None,
    tail: Tail = "flush",
    **layout: Any,
) -> StepPlan:
    """What `accumulate` will yield for the same arguments, for a scheduler.

    A stream is counted, unless `batches_per_epoch` is given. In place of a loader, give a number
    of samples, with `batch_size`, `ranks` and `drop_last`.

    >>> plan_steps(10, 4).total_steps, plan_steps(10, 4, batch_size=2, ranks=2).total_steps
    (3, 1)
    """
    if isinstance(loader, (int, Integral)):
        return plan_samples(
            int(loader), steps, epochs=epochs, max_steps=max_steps, tail=tail, **layout
        )
    if layout:
        raise ArgumentError(f"The loader decides {', '.join(layout)}. Leave that out.")
    schedule = Schedule(steps, epochs, max_steps, tail)
    if batches_per_epoch is not None:
        check_count("`batches_per_epoch`", batches_per_epoch, least=0)
        return plan(schedule, batches_per_epoch, None)
    return plan(schedule, *_count(loader, DEFAULT_LIMIT))


def _count(loader: Any, limit: int) -> tuple[int, int]:
    """The steps on this rank, and the fillers over all ranks."""
    check_count("`limit`", limit)

    def count(up_to: Callable[[int], int | None], most: int) -> int:
        batches = up_to(most)
        if batches is None:
            raise GatherError(
                f"The loader has more than {limit:,} batches, and may be endless. Raise `limit=`, "
                "or give `max_steps` and go without the length."
            )
        return batches

    prepared = prepared_in(loader)
    if prepared is None:
        return count(partial(count_up_to, loader), limit), 0
    group, strategy = prepared.group, prepared.strategy
    own = partial(count, strategy.source.count, limit * (group.size if strategy.shares_data else 1))
    counts = engine.share_result(group, engine.Call("count_batches"), own)
    steps = prepared.steps_for(counts)
    if steps is None:
        raise GatherError("With balance=True, the batches of a rank are not known in advance.")
    return steps, strategy.fillers(counts)
