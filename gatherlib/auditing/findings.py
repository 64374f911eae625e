"""Compares what the ranks have drawn from one loader."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_SHOWN = 10
_PREPARE = (
    "Give every rank the whole data set, and loop over "
    "`gatherlib.prepare(loader, split_last=True)`."
)


class Drawn(NamedTuple):
    """One pass over one loader, on one rank."""

    size: int | None
    indices: list[Any] | None
    """None for a stream."""
    samples: int
    steps: int
    is_whole: bool
    drops_last: bool
    batches: list[int]
    """A checksum of each batch of a stream."""
    content: dict[str, Any]
    """Checksums of a few samples of a map-style data set."""


@dataclass
class Audit:
    """The counts are over all ranks. `repeated` and `missed` hold indices."""

    loader: str
    samples: int | None
    drawn: int
    steps: list[int]
    is_whole: bool
    repeated: list[Any]
    missed: list[int]
    findings: list[str]
    fix: str | None
    has_own_parts: bool = False
    """Each rank has a data set of its own, so it is not known what the whole is."""

    def __str__(self) -> str:
        size = "an unknown number of" if self.samples is None else f"{self.samples:,}"
        lines = [f"{size} samples in the data set, {self.drawn:,} drawn", *self.findings]
        lines += (
            [] if self.is_whole else ["No pass ran to its end, so missed samples are not known."]
        )
        if self.has_own_parts:
            lines += [
                "Each rank has its own part. Whether they overlap or leave a gap is not seen."
            ]
        lines += [f"Fix: {self.fix}"] if self.fix else ["No finding."]
        return "\n  ".join([f"Loader made at {self.loader}", *lines])


def audit(name: str, of_ranks: Sequence[Drawn | None]) -> Audit:
    """`of_ranks` has None for a rank that never read the loader."""
    readers = [drawn for drawn in of_ranks if drawn]
    steps, first = [drawn.steps if drawn else 0 for drawn in of_ranks], readers[0]
    is_whole = all(drawn.is_whole for drawn in readers)
    result = Audit(
        name, first.size, sum(x.samples for x in readers), steps, is_whole, [], [], [], None
    )
    if first.indices is None:
        _compare_streams(result, readers)
    else:
        _compare_indices(result, readers)
    is_short = result.missed or (first.size or 0) > result.drawn
    if result.findings:
        result.fix = "Remove drop_last=True. " * bool(is_short and first.drops_last) + _PREPARE
    if is_whole and len({drawn.steps for drawn in readers}) > 1:
        result.findings.append(
            f"The ranks ran different numbers of steps: {_some(steps)}. A collective in the loop "
            "would hang, and a mean of the ranks' means would be off."
        )
        result.fix = result.fix or _PREPARE
    return result


def _compare_indices(result: Audit, readers: list[Drawn]) -> None:
    first = readers[0]
    is_one_set = all(
        x.size == first.size and all(x.content.get(k, v) == v for k, v in first.content.items())
        for x in readers
    )
    if not is_one_set and all(
        len(set(x.indices or ())) == x.size or not x.is_whole for x in readers
    ):
        result.samples = sum(x.size or 0 for x in readers)
        result.has_own_parts = True
        return
    if not is_one_set:
        result.findings.append("The ranks split indices among them, but hold different data sets.")
    counts = Counter(index for drawn in readers for index in drawn.indices or ())
    result.repeated = [index for index, count in counts.items() if count > 1]
    if result.is_whole and all(type(index) is int for index in counts):
        result.missed = [index for index in range(first.size or 0) if index not in counts]
    for word, indices in (("Repeated", result.repeated), ("Missed", result.missed)):
        if indices:
            result.findings.append(f"{word}: {len(indices):,}, at indices {_some(indices)}.")


def _compare_streams(result: Audit, readers: list[Drawn]) -> None:
    holders = Counter(mark for drawn in readers for mark in set(drawn.batches))
    if shared := sum(count > 1 for count in holders.values()):
        result.findings.append(f"Repeated: {shared:,} batches were drawn on more than one rank.")
    sizes = [drawn.size or 0 for drawn in readers]
    if result.samples is not None and result.is_whole:
        if result.drawn == sum(sizes) and not shared:
            result.samples = result.drawn  # Each rank's length is that of its own part.
            result.has_own_parts = len(readers) > 1
        elif result.drawn != result.samples:
            result.findings.append(
                "The samples that were drawn are not as many as the stream says."
            )


def _some(values: Sequence[Any]) -> str:
    return ", ".join(map(str, values[:_SHOWN])) + ", ..." * (len(values) > _SHOWN)
