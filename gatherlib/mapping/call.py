"""`map_batches` itself."""

import os
from collections.abc import Callable, Iterable, Mapping, MappingView, Set, Sized
from contextlib import ExitStack
from numbers import Integral
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from gatherlib.errors import ArgumentError
from gatherlib.exchange.headers import Call
from gatherlib.groups import GroupLike, as_group, devices
from gatherlib.loading.loader import prepared_in
from gatherlib.loading.prepare import prepare
from gatherlib.loading.sources import random_state
from gatherlib.mapping import repeats
from gatherlib.mapping.jobs import ItemJob, Job, Keeping, LoaderJob
from gatherlib.mapping.running import run


def map_batches(
    function: Callable[[Any], Any],
    data: Any,
    *,
    batch_size: int | None = None,
    sort_by: Callable[[Any], Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    group: GroupLike = None,
    dst: int | None = None,
    pad_value: Any = None,
    pad_side: Any = "right",
    folder: str | os.PathLike[str] | None = None,
    resume: str | None = None,
    balance: bool = False,
    progress: bool | None = None,
    check_data: bool = True,
) -> Any:
    """Return `function(batch)` for all of `data`, joined, on the CPU. Every rank must call.

    Each batch runs under its own seed, which follows from torch's on the first rank.

    Args:
        function: For items, it returns one row for each: a list, a tensor, or a dict of those.
        data: Items, such as a list or a map-style data set, whose rows come in their order. Or a
            loader or a stream, which is dealt as by `prepare`.
        batch_size: Items in a batch. By default, 1.
        sort_by: Gives an item's length. Items of like length are batched, and the longest go first.
        collate_fn: Makes a batch of a list of items. By default the batch is that list.
        folder, resume: Keep the results there under that name, and skip what it has already.
        progress: Whether to show a bar. By default, only on a terminal.
        group, balance, check_data: As for `prepare`.
        dst, pad_value, pad_side: As for `gather_for_metrics`.

    Raises:
        GatherError: On every rank, if `function` raises on any. Finished work is written first.

    >>> map_batches(lambda words: [w.upper() for w in words], ["a", "ccc", "bb"], sort_by=len)
    ['A', 'CCC', 'BB']
    """
    if not callable(function):
        raise ArgumentError("`map_batches` takes the function first, and then the data.")
    if batch_size is not None and not (isinstance(batch_size, Integral) and batch_size > 0):
        raise ArgumentError(f"`batch_size` must be a positive integer, not {batch_size!r:.80}.")
    keeping = Keeping(pad_value, pad_side, folder, resume)
    has_options = not (batch_size is sort_by is collate_fn is None)
    items, size = _as_items(data, has_options), int(batch_size or 1)
    devices.own()  # This starts the accelerator, so that the first batch seeds it too.
    function = repeats.watched(function, data) if resume is None else function
    job: Job
    with random_state.untouched(random_state.global_rngs()), ExitStack() as cleanup:
        if items is not None:
            job = ItemJob(items, size, sort_by, collate_fn, as_group(group), cleanup)
            job.start(keeping, balance, check_data)
        else:
            if isinstance(data, IterableDataset) and sort_by is None:
                data = DataLoader(data, size, collate_fn=collate_fn or list)
            elif has_options:
                raise ArgumentError(
                    "A loader makes its own batches, and a stream cannot be sorted. To use "
                    "`batch_size`, `sort_by` and `collate_fn`, pass a list or a map-style data set."
                )
            loader = prepare(data, group=group, balance=balance, check_data=check_data)
            job = LoaderJob(loader, keeping, cleanup)
        Call("map_batches", dst=dst).check_dst(job.loader.group.size)  # Not after hours of work
        run(function, job, progress)
        return job.gather(dst)


def _as_items(data: Any, wants_batching: bool) -> Any:
    """`data` as something that has a length and indices, or None if it is a loader or a stream."""
    if isinstance(data, MappingView):
        return list(data)  # type: ignore[call-overload]
    if isinstance(data, (str, bytes, Set, Mapping)) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise ArgumentError(
            f"`data` must be items in a fixed order, or a loader, not a {type(data).__name__}. "
            "Pass a list with one item for each row."
        )
    if isinstance(data, (DataLoader, IterableDataset)) or prepared_in(data):
        return None
    if hasattr(data, "iloc"):  # pandas takes an index for a label, or a column's name.
        return data.to_dict("records") if data.ndim == 2 else data.tolist()
    if isinstance(data, Sized) and hasattr(data, "__getitem__"):
        return data
    return list(data) if wants_batching else None
