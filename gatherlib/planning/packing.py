"""How many sequences each of trl's ways of packing makes, from the lengths of the texts alone."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

_MAP_BATCH = 1000  # trl packs within each batch of `Dataset.map`.


class Length(NamedTuple):
    characters: int
    tokens: int


class Packed(NamedTuple):
    sequences: int
    tokens_kept: int


def in_map_batches(strategy: str, lengths: Iterable[Length], size: int) -> Iterator[Packed]:
    """
    >>> lengths = [Length(0, tokens) for tokens in (5, 3, 9)]
    >>> [next(in_map_batches(name, lengths, 8)) for name in ("bfd", "wrapped")]
    [Packed(sequences=2, tokens_kept=16), Packed(sequences=3, tokens_kept=17)]
    """
    tokens = (length.tokens for length in lengths)
    while batch := list(islice(tokens, _MAP_BATCH)):
        yield STRATEGIES[strategy](batch, size)


def in_buffers(lengths: Iterable[Length], size: int, characters: float) -> Iterator[Packed]:
    """`ConstantLengthDataset`: it fills a buffer by characters, and drops each buffer's tail."""
    held = tokens = 0
    for length in lengths:
        held, tokens = held + length.characters, tokens + length.tokens
        if held >= characters:
            yield Packed(tokens // size, tokens - tokens % size)
            held = tokens = 0
    yield Packed(tokens // size, tokens - tokens % size)


def _unpacked(lengths: list[int], size: int) -> Packed:
    return Packed(len(lengths), sum(min(length, size) for length in lengths))


def _wrapped(lengths: list[int], size: int) -> Packed:
    return Packed(-(-sum(lengths) // size), sum(lengths))


def _best_fit(lengths: list[int], size: int) -> Packed:
    """Longest first, each into the fullest sequence that has room. What is too long is cut."""
    lengths = sorted((min(length, size) for length in lengths if length), reverse=True)
    rooms: list[int] = []
    for length in lengths:
        tightest = bisect_left(rooms, length)
        insort(rooms, (rooms.pop(tightest) if tightest < len(rooms) else size) - length)
    return Packed(len(rooms), sum(lengths))


def _best_fit_split(lengths: list[int], size: int) -> Packed:
    rests = _best_fit([length % size for length in lengths], size)
    return Packed(sum(length // size for length in lengths) + rests.sequences, sum(lengths))


STRATEGIES: dict[str, Callable[[list[int], int], Packed]] = {
    "none": _unpacked,
    "wrapped": _wrapped,
    "bfd": _best_fit,
    "bfd_split": _best_fit_split,
}
PACKINGS = (*STRATEGIES, "constant-length")
