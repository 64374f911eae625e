"""Notices what a `collate_fn` does: which samples it drops, and which lists it makes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from gatherlib.passes.turns import Batch
from gatherlib.payload.rows import Collated, common_rows, field_lists_in, texts_in


class Shortened(NamedTuple):
    batch: Any
    rows: int


@dataclass(frozen=True)
class CountingCollate:
    """Wraps a `collate_fn`. It returns `Shortened` for a batch that has lost samples."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        if not isinstance(samples, list):
            return self.collate(samples)
        given, present = len(samples), sum([sample is not None for sample in samples])
        batch = self.collate(samples)
        # Fewer rows alone prove nothing: a collator may pack its samples, or put time first.
        evidence = {present, *map(len, texts_in(batch))} - {given}
        rows = (common_rows(batch) if present else 0) if evidence else None
        return Shortened(batch, rows) if rows is not None and rows in evidence else batch


class ListFinder:
    """Says which of a batch's lists hold fields, for the batches of one pass."""

    def __init__(self, loader: Any) -> None:
        self._collate = getattr(loader, "collate_fn", None)
        self._usual_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        self._usual: Collated | None = None

    def of(self, loaded: Any, batch: Batch) -> Collated:
        if self._usual is None:  # default_collate makes the same lists of every batch.
            is_default = self._collate is default_collate
            lists = field_lists_in(loaded) if is_default else frozenset()
            self._usual = Collated(lists, (), is_default, is_typical=True)
        is_typical = batch.place == 0 or batch.size == self._usual_size
        texts = texts_in(loaded) if type(loaded) is list and self._collate is not list else ()
        if is_typical and not texts:
            return self._usual
        return self._usual._replace(texts=texts, is_typical=is_typical)
