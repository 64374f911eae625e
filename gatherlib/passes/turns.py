"""Who gets which batch. This is arithmetic only: no tensors, and no communication."""

import struct
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

_FINGERPRINT = struct.Struct("<I?")


class Batch(NamedTuple):
    """A batch that one process would see: its indices, or the loaded data."""

    content: Any
    rows: int | None
    """Real samples. None if the loader does not do the batching."""
    size: int | None
    """Samples with padding."""
    fingerprint: int = 0
    place: int = 0
    """Its position among the batches of the pass."""
    sample_sum: int = 0
    """If asked for, a checksum whose sum over a pass does not depend on the samples' order."""
    indices: Any = None


class Turn(NamedTuple):
    """One rank's share of one round."""

    number: int
    batch: Batch
    filler: bool
    idle: bool
    """Whether the rank sits this round out, and does not load the batch."""
    last: bool
    round_rows: int | None
    """Real samples in the round, over all ranks, where this rank knows them."""
    has_padding: bool
    """Whether any rank's batch of this round is a filler, or holds repeated samples."""
    batches_dealt: int | None
    """Over all ranks, up to the end of this round. None if each rank has its own data."""
    pass_fingerprint: int
    """Of all batches up to the end of this round, and of whether more follow."""


class Round(NamedTuple):
    """Up to one batch for each rank."""

    batch: Callable[[int], Batch]
    batches: int
    rows: int
    has_repeats: bool
    fingerprint: int
    last: bool


def deal(batches: Iterable[Batch], rank: int, ranks: int, fillers: bool = True) -> Iterator[Turn]:
    """Take turns. A rank left without a batch repeats the first of the round, as a filler.

    >>> batches = [Batch(name, 1, 1) for name in "abc"]
    >>> [(turn.batch.content, turn.filler) for turn in deal(batches, rank=1, ranks=2)]
    [('b', False), ('c', True)]
    """
    # Some sources can make a round without making the other ranks' batches.
    rounds = batches.rounds(ranks) if hasattr(batches, "rounds") else _rounds(batches, ranks)
    so_far = 0
    for number, (batch, count, rows, repeats, fingerprint, last) in enumerate(rounds):
        so_far = zlib.crc32(_FINGERPRINT.pack(fingerprint, last), so_far)
        mine, dealt = batch(rank if rank < count else 0), number * ranks + count
        filler, padding = rank >= count, repeats or (fillers and count < ranks)
        yield Turn(number, mine, filler, filler and not fillers, last, rows, padding, dealt, so_far)


def _rounds(batches: Iterable[Batch], ranks: int) -> Iterator[Round]:
    batches = iter(batches)
    upcoming = list(islice(batches, 1))
    while upcoming:
        dealt = upcoming + list(islice(batches, ranks - 1))
        upcoming = list(islice(batches, 1)) if len(dealt) == ranks else []
        rows = sum([samples_in(batch.rows) for batch in dealt])
        repeats = any(batch.rows != batch.size for batch in dealt)
        fingerprint = zlib.crc32(array("I", [batch.fingerprint for batch in dealt]))
        yield Round(dealt.__getitem__, len(dealt), rows, repeats, fingerprint, not upcoming)


def steps_for(batches: int, rank: int, ranks: int, even_steps: bool) -> int:
    """How many steps a rank runs.

    >>> steps_for(3, 1, 2, even_steps=True), steps_for(3, 1, 2, even_steps=False)
    (2, 1)
    """
    return len(range(0 if even_steps else rank, batches, ranks))


def samples_in(rows: int | None) -> int:
    """Where the loader does not do the batching, each item is one sample."""
    return 1 if rows is None else rows
