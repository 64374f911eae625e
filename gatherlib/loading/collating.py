"""Two things done to a loaded batch: pad it, and keep it safe from its source."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor

from gatherlib.errors import GatherError
from gatherlib.loading.dealing import padded
from gatherlib.payload.packing import common_rows, select_rows

_IMMUTABLE = frozenset({int, float, str})


@dataclass(frozen=True)
class Padding:
    """Wraps a `collate_fn`, to fill short batches with the real rows first."""

    collate: Callable[[Any], Any]
    size: int

    def __call__(self, samples: Any) -> Any:
        is_list = isinstance(samples, list)
        if is_list and not 0 < len(samples) < self.size:
            return self.collate(samples)
        # Padding after collating is safe even if `collate_fn` sorts its samples.
        batch = self.collate(detached(samples))
        rows = common_rows(batch)
        if rows and (rows == len(samples) or not is_list):
            order = [min(row, rows - 1) for row in range(max(rows, self.size))]
            return select_rows(batch, order, rows)
        if not is_list:
            raise GatherError("This batch cannot be padded. Use even_batches=False.")
        return self.collate(padded(samples, self.size))


def detached(batch: Any) -> Any:
    """A copy of the containers and the numbers, for a source that refills them."""
    if isinstance(batch, Tensor):
        return batch.clone().pin_memory() if batch.is_pinned() else batch.clone()
    if isinstance(batch, np.ndarray):
        return batch.copy()
    if type(batch) in (list, tuple):
        is_flat = _IMMUTABLE.issuperset(map(type, batch))
        return type(batch)(batch if is_flat else map(detached, batch))
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(map(detached, batch))
    if isinstance(batch, MutableMapping):
        result = copy.copy(batch)
        for key, value in batch.items():
            result[key] = detached(value)
        return result
    if is_dataclass(type(batch)):
        instance = copy.copy(batch)
        for field in fields(batch):
            object.__setattr__(instance, field.name, detached(getattr(batch, field.name)))
        return instance
    return batch
