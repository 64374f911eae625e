"""Copies of a batch, which its source may refill, and of a loader, which is the user's."""

import copy
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from gatherlib.payload.tree import map_fields

_IMMUTABLE = frozenset({int, float, str})


def copy_batch(batch: Any) -> Any:
    """Return a copy of the containers, tensors and arrays in `batch`."""
    return _copy_field(batch) if _is_flat(batch) else map_fields(_copy_field, batch, _is_flat)


def clone_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """Return a copy of `loader` with all its other settings, which yields its batches in order."""
    clone = copy.copy(loader)
    # DataLoader's __setattr__ refuses a new sampler, and subclasses have their own __init__.
    vars(clone).update(changes, in_order=True, _iterator=None)
    return clone


def _is_flat(value: Any, _: object = None) -> bool:
    return type(value) in (list, tuple) and _IMMUTABLE.issuperset(map(type, value))


def _copy_field(field: Any) -> Any:
    if isinstance(field, Tensor):
        return field.clone().pin_memory() if field.is_pinned() else field.clone()
    return field.copy() if isinstance(field, (list, np.ndarray)) else field
