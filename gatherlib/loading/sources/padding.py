"""Fills a short batch with its own samples, for `even_batches=True`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gatherlib.errors import ArgumentError
from gatherlib.loading.sources import fingerprint, random_state
from gatherlib.loading.sources.copying import copy_batch
from gatherlib.payload.rows import common_rows, row_counts, select_rows, split_batch


def padded(items: Any, size: int | None) -> Any:
    """Repeat indices, samples or row numbers up to `size`.

    >>> padded([7, 8], 5)
    [7, 8, 7, 8, 7]
    """
    if size is None or not 0 < len(items) < size:
        return items
    return [items[position % len(items)] for position in range(size)]


@dataclass(frozen=True)
class PaddingCollate:
    """Wraps a `collate_fn`, to fill short batches with the real rows first."""

    collate: Callable[[Any], Any]
    size: int

    def __call__(self, samples: Any) -> Any:
        is_list = isinstance(samples, list)
        if is_list and not 0 < len(samples) < self.size:
            return self.collate(samples)
        # Padding after collating is safe even if `collate_fn` sorts its samples.
        with random_state.untouched(random_state.rngs_in([]) if is_list else []):
            batch = self.collate(copy_batch(samples))
        rows = common_rows(batch)
        if rows and (rows == len(samples) or not is_list):
            return select_rows(batch, padded(list(range(rows)), self.size), rows)
        whole = self.collate(padded(samples, self.size)) if is_list else None
        if not (is_list and _starts_with(whole, batch, len(samples), self.size)):
            raise ArgumentError(
                "This batch cannot be padded: not every field has one row per sample, and "
                "`collate_fn` does not keep the samples in order. Use even_batches=False."
            )
        return whole


def _starts_with(whole: Any, real: Any, rows: int, size: int) -> bool:
    """Whether each field of `whole` that has one row per sample begins as in `real`."""
    wholes, reals = split_batch(whole, size), split_batch(real, rows)
    counts = dict(row_counts(reals))
    return all(
        fingerprint.of_value(wholes[path][:rows]) == fingerprint.of_value(reals[path])
        for path, count in row_counts(wholes)
        if count == size and counts.get(path) == rows
    )
