"""Checks that under `sharded=True` each sample is in one rank's part, and in only one."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Sampler, Subset

from gatherlib.errors import ArgumentError, RankMismatchError, name_ranks
from gatherlib.exchange import engine
from gatherlib.exchange.headers import Call
from gatherlib.groups import Group
from gatherlib.loading.checks import content
from gatherlib.loading.sources import samplers
from gatherlib.loading.sources.copying import clone_loader
from gatherlib.passes.turns import Turn

_ROUNDS_COMPARED = 16
_DEAL_IT = "Give every rank all of the data and leave `sharded` out: `prepare` does the splitting."
_WHERE = "comparing the parts of sharded data"

# Streams that split themselves by rank, by their package: whether one is set to repeat or drop
# samples, and the way to an exact result.
_LIBRARIES: dict[str, tuple[Callable[[Any], object], str]] = {
    "litdata": (
        lambda stream: getattr(stream, "drop_last", False),
        "A litdata stream splits itself by rank, and by default drops its tail. Build it with "
        "`drop_last=False`, and say that it is sharded.",
    ),
    "streaming": (
        lambda stream: hasattr(stream, "replication"),
        "A Mosaic stream splits itself by rank, and repeats samples to even the ranks out. Build "
        "it with `replication=` the number of ranks, and do not say that it is sharded.",
    ),
}


def advice_for(loader: Any) -> str | None:
    """Return what to do about a sampler or stream that splits by rank, if the loader has one."""
    for _, (_, advice) in _known_streams(loader):
        return advice
    for part in samplers.parts_that_know_ranks(loader):
        if isinstance(part, IterableDataset):
            continue  # A user's own stream is most likely split exactly.
        setting = "num_replicas" if hasattr(part, "num_replicas") else "world_size"
        return (
            f"The loader's {type(part).__name__} splits the data by rank, and may repeat or drop "
            f"samples to even the ranks out. Build it with `{setting}=1, rank=0`, and leave "
            "`sharded` out: `prepare` does the splitting."
        )
    return None


def check_streams(
    group: Group, loader: Any, furthest: Turn | None, draw: Callable[[], Turn | None]
) -> None:
    """Raise if a stream is known to be inexact, or if two ranks' streams begin alike."""
    for stream, (is_inexact, advice) in _known_streams(loader):
        if is_inexact(stream):
            raise ArgumentError(advice)
    if _has_sampler_for_ranks(loader):  # Its indices cannot be seen from here.
        raise ArgumentError(advice_for(loader))
    for number in range(1, _ROUNDS_COMPARED + 1):
        marks = engine.share(group, _WHERE, furthest and (furthest.pass_fingerprint, furthest.last))
        twins = [mark for mark, ranks in Counter(filter(None, marks)).items() if ranks > 1]
        if not twins:
            return
        if number == _ROUNDS_COMPARED or twins[0][1]:
            ranks = name_ranks(rank for rank, mark in enumerate(marks) if mark == twins[0])
            raise RankMismatchError(
                f"The loader is said to be sharded, but {ranks} have the same batches. {_DEAL_IT} "
                f"{content.WAY_OUT}"
            )
        furthest = engine.confirmed(group, _WHERE, draw)


def check_indices(group: Group, loader: Any, turns: Iterable[Turn]) -> None:
    """Raise RankMismatchError if parts of one data set overlap, or have been evened out."""
    drawn, dataset = list(turns), loader.dataset
    indices = _as_array(drawn)
    while indices is not None and type(dataset) is Subset:
        indices, dataset = np.asarray(dataset.indices, np.int64)[indices], dataset.dataset
    size = samplers.length_of(dataset)

    def own() -> Any:
        checksums = content.checksums(clone_loader(loader, dataset=dataset))
        return (
            repr((size, checksums)) if checksums else None,
            indices is not None,
            not drawn or drawn[-1].last,
        )

    names, are_numbers, are_whole = zip(*engine.share_result(group, Call(_WHERE), own), strict=True)
    is_split_by_rank = _has_sampler_for_ranks(loader)
    if not all(are_numbers):
        if is_split_by_rank:
            raise ArgumentError(advice_for(loader))
        return
    if len(set(filter(None, names))) == len(list(filter(None, names))):
        return  # Each rank has a data set of its own.
    assert indices is not None
    parts = engine.share(group, _WHERE, (np.unique(indices), len(indices)), dst=0)

    def find_fault() -> str | None:
        for name in dict.fromkeys(filter(None, names)):
            unique, counts = zip(
                *(part for part, x in zip(parts, names, strict=True) if x == name), strict=True
            )
            values, holders = np.unique(np.concatenate(unique), return_counts=True)
            if (holders > 1).any():
                return f"sample {values[holders > 1][0]} of one data set is on several ranks"
            is_evened = is_split_by_rank and all(are_whole) and len(set(counts)) == 1
            if (
                is_evened
                and size
                and 0 < size - len(values) < group.size * len(drawn[0].batch.content)
            ):
                return f"{size - len(values)} of its {size} samples are on no rank"
        return None

    if fault := engine.from_first([group], _WHERE, find_fault):
        advice = advice_for(loader) or _DEAL_IT
        raise RankMismatchError(
            f"The loader is said to be sharded, but {fault}. {advice} {content.WAY_OUT}"
        )


def _as_array(turns: list[Turn]) -> Any:
    """All the indices that were drawn, or None if they are not whole numbers."""
    batches = [
        turn.batch.content if turn.batch.rows is not None else [turn.batch.content]
        for turn in turns
    ]
    indices = [
        index
        for batch in batches
        for index in (batch.tolist() if hasattr(batch, "tolist") else batch)
    ]
    return (
        np.array(indices, np.int64)
        if all(isinstance(x, (int, np.integer)) for x in indices)
        else None
    )


def _has_sampler_for_ranks(loader: Any) -> bool:
    return any(isinstance(part, Sampler) for part in samplers.parts_that_know_ranks(loader))


def _known_streams(loader: Any) -> list[tuple[Any, tuple[Callable[[Any], object], str]]]:
    return [
        (part, _LIBRARIES[package])
        for part in samplers.parts_of(loader)
        for package in {cls.__module__.partition(".")[0] for cls in type(part).__mro__}
        if package in _LIBRARIES and isinstance(part, IterableDataset)
    ]
