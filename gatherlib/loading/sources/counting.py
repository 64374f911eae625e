"""Counts the batches of a loader that is not prepared, and leaves no trace."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from gatherlib.errors import ArgumentError
from gatherlib.loading.sources import fingerprint, random_state, samplers
from gatherlib.loading.sources.copying import clone_loader


def count_up_to(loader: Any, limit: int) -> int | None:
    """Return None if there are more than `limit`. Raises ArgumentError for a one-shot stream."""
    if samplers.is_indexed(loader):
        sampler = getattr(loader, samplers.slot_of(loader))
        _check_repeatable(sampler)
        if samplers.has_true_length(sampler):
            return len(sampler)
        with samplers.rehearsal(loader) as copy:
            # A sampler with a length ends, however long it is.
            return _read(copy, sys.maxsize if samplers.has_length(sampler) else limit)
    _check_repeatable(getattr(loader, "dataset", loader))
    if not (samplers.is_stock(loader) and loader.batch_size and not loader.num_workers):
        # A copy, or persistent workers would start now, with seeds that the run does not know.
        return _read(clone_loader(loader) if samplers.is_stock(loader) else loader, limit)
    # The samples alone tell, and collating them would take most of the time.
    size = loader.batch_size
    samples = _read(loader.dataset, (limit + 1) * size - 1)
    if samples is None:
        return None
    batches: int = samples // size if loader.drop_last else -(-samples // size)
    return batches if batches <= limit else None


def _check_repeatable(source: Any) -> None:
    """Refuse what is plainly an iterator, before any of it is read."""
    is_bare = isinstance(source, Iterator) and not hasattr(source, "__dict__")
    held = _iterators_in(source)
    # One that starts again at `iter` has replaced an iterator by then.
    if is_bare or (held and iter(source) is iter(source) and _iterators_in(source) == held):
        raise _one_shot()


def _iterators_in(source: Any) -> list[Iterator[Any]]:
    return [value for value in samplers.attributes_of(source) if isinstance(value, Iterator)]


def _read(source: Any, limit: int) -> int | None:
    """Count the items, leave the random numbers as they were, and check that none was used up."""

    def start() -> tuple[int | None, Iterator[Any]]:
        items = samplers.started(source)
        return next(map(fingerprint.of_value, items), None), items

    generators = samplers.generators_of(source)
    with random_state.untouched(generators):
        first, items = start()
        count = (first is not None) + sum(1 for _ in islice(items, limit))
    with random_state.untouched(generators):
        again, _ = start()
    if first is not None and (again is None or (count > limit and again != first)):
        raise _one_shot()
    return count if count <= limit else None


def _one_shot() -> ArgumentError:
    return ArgumentError(
        "The data can be read only once, so counting uses it up. Make `__iter__` start from the "
        "beginning each time, or give the length as `batches_per_epoch`."
    )
