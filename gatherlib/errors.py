"""The errors that gatherlib raises, and the wording that their messages share."""

from collections.abc import Iterable
from itertools import groupby

_MOST_LISTED = 8


class GatherError(RuntimeError):
    """Base of every error that gatherlib raises on purpose."""


class ArgumentError(GatherError, ValueError):
    """A call was given an option or data that it cannot take."""


class RankMismatchError(GatherError):
    """The ranks disagree: on the call that they make, on its options, or on their data."""


class RankLostError(GatherError):
    """A rank has ended, cannot be reached, or is later than the timeout allows."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Name ranks briefly, however many there are.

    >>> name_ranks([3]), name_ranks([0, 1, 2, 5])
    ('rank 3', 'ranks 0-2, 5')
    """
    ordered = sorted(set(ranks))
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(spans) > _MOST_LISTED:
        spans[_MOST_LISTED:] = [f"... ({len(ordered)} in all)"]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans)}"


def by_rank(values: Iterable[tuple[int, str]]) -> str:
    """List each distinct value once, on a line of its own, with the ranks that hold it."""
    holders: dict[str, list[int]] = {}
    for rank, value in values:
        holders.setdefault(value, []).append(rank)
    lines = [f"\n  {name_ranks(ranks)}: {value}" for value, ranks in holders.items()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"\n  and {len(lines) - _MOST_LISTED} more"]
    return "".join(lines)


def not_a_member() -> ArgumentError:
    return ArgumentError("This rank is not in that group. Only its members may use it.")
