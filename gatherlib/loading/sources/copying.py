"""Copies of a batch, which its source may refill, and of a loader, which is the user's."""

import copy
from inspect import ismodule
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from gatherlib.payload.tree import map_fields

_DATA = (Tensor, np.ndarray, list, dict)
_IMMUTABLE = frozenset({int, float, str})


def copy_batch(batch: Any) -> Any:
    """Return a copy of the containers, objects, tensors and arrays in `batch`."""
    return _copy_field(batch) if _is_flat(batch) else map_fields(_copy_field, batch, _is_flat)


def copy_indices(indices: Any) -> Any:
    """Like `copy_batch`, but objects stay as they are: a data set may know its keys by identity."""
    return _copy_data(indices) if _is_flat(indices) else map_fields(_copy_data, indices, _is_flat)


def clone_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """Return a copy of `loader` with all its other settings, which yields its batches in order."""
    clone = copy.copy(loader)
    # DataLoader's __setattr__ refuses a new sampler, and subclasses have their own __init__.
    vars(clone).update(changes, in_order=True, _iterator=None)
    return clone


def _is_flat(value: Any, _: object = None) -> bool:
    return type(value) in (list, tuple) and _IMMUTABLE.issuperset(map(type, value))


def _copy_field(field: Any) -> Any:
    if _is_open_object(field):  # Its tensors may be refilled too, but what else it holds is shared.
        field = copy.copy(field)
        held = vars(field)
        held.update(map_fields(_copy_data, held, _is_flat))
        return field
    return _copy_data(field)


def _copy_data(field: Any) -> Any:
    if isinstance(field, Tensor):
        # A worker's batch is pinned later, and asking would start CUDA in a forked process.
        is_pinned = get_worker_info() is None and field.is_pinned()
        return field.clone().pin_memory() if is_pinned else field.clone()
    return field.copy() if isinstance(field, (list, np.ndarray)) else field


def _is_open_object(value: Any) -> bool:
    """Whether it holds data in its attributes, and a copy of it closes nothing at its end."""
    cls: Any = type(value)
    attributes = getattr(value, "__dict__", None)
    if (
        type(attributes) is not dict
        or isinstance(value, _DATA)
        or callable(value)
        or ismodule(value)
    ):
        return False
    is_copyable = cls.__reduce_ex__ is object.__reduce_ex__ and not hasattr(cls, "__del__")
    return is_copyable and any(isinstance(held, _DATA) for held in attributes.values())
