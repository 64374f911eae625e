"""`count_batches` and `plan_steps`: the length of an epoch, before the run."""

from collections.abc import Iterable, Iterator
from itertools import islice
from numbers import Integral
from typing import Any

from gatherlib import engine
from gatherlib.errors import GatherError
from gatherlib.loading import fingerprint, randomness, samplers
from gatherlib.loading.dealing import steps_for
from gatherlib.loading.loader import prepared_in
from gatherlib.loading.source import variant
from gatherlib.loading.streamed import is_plain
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
        raise GatherError(f"The loader decides {', '.join(layout)}. Leave that out.")
    schedule = Schedule(steps, epochs, max_steps, tail)
    if batches_per_epoch is not None:
        check_count("`batches_per_epoch`", batches_per_epoch, least=0)
        return plan(schedule, batches_per_epoch, None)
    return plan(schedule, *_count(loader, DEFAULT_LIMIT))


def count_up_to(loader: Any, limit: int) -> int | None:
    """The batches of a loader that is not prepared, or None if a stream has more than `limit`."""
    if is_plain(loader) and not samplers.is_stream(loader):
        sampler = getattr(loader, samplers.slot_of(loader))
        _check_repeatable(sampler)
        if samplers.has_length(sampler):
            with randomness.untouched(samplers.generators_of(loader)):
                return len(sampler)
        with samplers.rehearsal(sampler, loader.dataset) as copy:
            return _read(copy, limit)
    _check_repeatable(getattr(loader, "dataset", loader))
    if not (is_plain(loader) and loader.batch_size and not loader.num_workers):
        # A copy, or persistent workers would start now, with seeds that the run does not know.
        return _read(variant(loader) if is_plain(loader) else loader, limit)
    # The samples alone tell, and collating them would take most of the time.
    size = loader.batch_size
    samples = _read(loader.dataset, (limit + 1) * size - 1)
    if samples is None:
        return None
    batches: int = samples // size if loader.drop_last else -(-samples // size)
    return batches if batches <= limit else None


def _count(loader: Any, limit: int) -> tuple[int, int]:
    """The steps on this rank, and the fillers over all ranks."""
    check_count("`limit`", limit)

    def count(original: Any, most: int) -> int:
        batches = count_up_to(original, most)
        if batches is None:
            raise GatherError(
                f"The loader has more than {limit:,} batches, and may be endless. Raise `limit=`, "
                "or give `max_steps` and go without the length."
            )
        return batches

    prepared = prepared_in(loader)
    if prepared is None:
        return count(loader, limit), 0
    group, dealer, options = prepared.group, prepared.dealer, prepared.options
    if dealer.balances:
        raise GatherError("With balance=True, the batches of a rank are not known in advance.")

    def own_count() -> int | None:
        if options.dispatch and group.rank:
            return None
        with dealer.unsplit():
            batches = count(dealer.loader, limit * dealer.seat[1])
        return options.recut.count(batches) if options.recut else batches

    counts: list[Any] = engine.share_result(group, engine.Call("count_batches"), own_count)
    if dealer.sharded:
        steps = max(counts) if options.even_steps else counts[group.rank]
        real = sum(counts)
    else:
        # Where the length depends on random numbers, a pass follows rank 0's.
        steps, real = steps_for(counts[0], *dealer.seat), counts[0]
    return max(steps - options.skip_steps, 0), (steps * group.size - real) * options.even_steps


def _check_repeatable(source: Any) -> None:
    """Refuse what is plainly an iterator, before any of it is read."""
    held = [value for value in samplers.attributes_of(source) if isinstance(value, Iterator)]
    is_bare = isinstance(source, Iterator) and not hasattr(source, "__dict__")
    if is_bare or (held and iter(source) is iter(source)):
        raise _one_shot()


def _read(source: Any, limit: int) -> int | None:
    """Count the items, leave the random numbers as they were, and check that none was used up."""

    def start() -> tuple[int | None, Iterator[Any]]:
        items = iter(source)
        return next(map(fingerprint.of_value, items), None), items

    generators = samplers.generators_of(source)
    with randomness.untouched(generators):
        first, items = start()
        count = (first is not None) + sum(1 for _ in islice(items, limit))
    with randomness.untouched(generators):
        again, _ = start()
    if first is not None and (again is None or (count > limit and again != first)):
        raise _one_shot()
    return count if count <= limit else None


def _one_shot() -> GatherError:
    return GatherError(
        "The data can be read only once, so counting uses it up. Make `__iter__` start from the "
        "beginning each time, or give the length as `batches_per_epoch`."
    )
