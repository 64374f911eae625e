"""Cuts and pads batches the way Accelerate does, and keeps track of which rows are real."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from gatherlib.errors import ArgumentError
from gatherlib.passes.turns import Batch
from gatherlib.payload.rows import common_rows


def _join_lists(parts: list[Any]) -> Any:
    return list(chain.from_iterable(parts))


@dataclass(frozen=True)
class Recutter:
    """Makes rounds of `ranks` batches. Contents are lists, unless `cut` and `join` are given."""

    ranks: int
    batch_size: int | None
    split: bool = False
    """Each batch is a round, and is cut into one piece for each rank."""
    wrap: bool = False
    """Fill the last round with the samples that the pass began with."""
    level: bool = False
    """Cut each round into equal pieces, as small as they can be."""
    drop: bool = False
    """Drop a last round that is not full."""
    cut: Callable[[Any, slice], Any] = operator.getitem
    join: Callable[[list[Any]], Any] = _join_lists

    @property
    def pads(self) -> bool:
        return self.level or (self.wrap and self.batch_size is not None)

    def count(self, batches: int) -> int:
        if self.split:
            return batches * self.ranks
        if self.drop:
            return batches - batches % self.ranks
        return batches + -batches % self.ranks if self.wrap or self.level else batches

    def __call__(self, batches: Iterable[Batch], refusals: list[str]) -> Iterator[Batch]:
        for place, batch in enumerate(self._pieces(iter(batches), refusals)):
            yield batch._replace(place=place)

    def _pieces(self, batches: Iterator[Batch], refusals: list[str]) -> Iterator[Batch]:
        first: list[Batch] = []
        while dealt := list(islice(batches, 1 if self.split else self.ranks)):
            if self.drop and not self.split and len(dealt) < self.ranks:
                refusals.append(
                    "With drop_last=True and an explicit `even_batches`, Accelerate drops whole "
                    "batches that one process would see. Leave `even_batches` out to keep them, "
                    "or use `accelerator.gather`."
                )
                return
            if self.split or self.pads:
                dealt = [_counted(batch) for batch in dealt]
            first = first or dealt
            if self.level or self.split:
                yield from self._recut(dealt, first)
            elif self.wrap and self.batch_size:
                yield from self._wrapped(dealt, first)
            else:
                yield from dealt
                if self.wrap:  # Without a batch size, whole batches are repeated.
                    spare = islice(chain(*[first] * self.ranks), self.ranks - len(dealt))
                    yield from (batch._replace(rows=0, filler=True) for batch in spare)

    def _recut(self, dealt: list[Batch], first: list[Batch]) -> Iterator[Batch]:
        rows = sum(batch.rows or 0 for batch in dealt)
        whole = self._joined(dealt)
        nominal = 0 if self.level else (self.batch_size or 0) // self.ranks
        size = max(nominal, -(-rows // self.ranks))
        if (self.wrap or self.level) and size * self.ranks > rows:
            whole = self.join([whole, self._opening(first, 0, size * self.ranks - rows)])
        mark = hash(tuple(batch.fingerprint for batch in dealt)) & 0xFFFFFFFF
        for rank in range(self.ranks):
            real = min(max(rows - rank * size, 0), size)
            if real or self.pads:
                piece = self.cut(whole, slice(rank * size, (rank + 1) * size))
                yield Batch(piece, real, size if self.pads else real, mark, filler=not real)

    def _wrapped(self, dealt: list[Batch], first: list[Batch]) -> Iterator[Batch]:
        size, used = self.batch_size or 0, 0
        for batch in dealt + [Batch([], 0, 0, filler=True)] * (self.ranks - len(dealt)):
            short = size - (batch.rows or 0)
            if short > 0:
                content = self.join([batch.content, self._opening(first, used, used + short)])
                batch, used = batch._replace(content=content, size=size), used + short
            yield batch

    def _opening(self, first: list[Batch], start: int, stop: int) -> Any:
        """Rows of the first round, repeated if it is too short."""
        repeats = -(-stop // max(sum(batch.rows or 0 for batch in first), 1))
        return self.cut(self._joined(first * repeats), slice(start, stop))

    def _joined(self, batches: list[Batch]) -> Any:
        return batches[0].content if len(batches) == 1 else self.join([b.content for b in batches])


def _counted(batch: Batch) -> Batch:
    rows = common_rows(batch.content) if batch.rows is None else batch.rows
    if rows is None:
        raise ArgumentError(
            "A batch cannot be split or padded, since its fields have no common number of rows. "
            "Give the loader a batch size, or leave out `split_batches` and `even_batches`."
        )
    return batch._replace(rows=rows, size=rows)
