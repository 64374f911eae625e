"""Gives each batch random numbers of its own, so that it does not matter who loads it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
    get_worker_info,
)

from gatherlib.groups import devices
from gatherlib.loading.sources import numpy_state, random_state

_PLAIN_DATA = (range, list, tuple, dict, torch.Tensor, np.ndarray, TensorDataset)


def may_draw(dataset: Any, collate: Any) -> bool:
    """Whether loading a batch runs code that could draw random numbers."""
    if type(dataset) is Subset:
        return may_draw(dataset.dataset, collate)
    if type(dataset) is ConcatDataset:
        return any(may_draw(part, collate) for part in dataset.datasets)
    return type(dataset) not in _PLAIN_DATA or collate not in (
        default_collate,
        default_convert,
        list,
    )


def seed_globals(seed: int) -> None:
    """Seed torch's CPU generator, NumPy and `random`, so that no two give the same numbers."""
    torch.default_generator.manual_seed(seed)
    # All three are Mersenne Twisters, and torch and NumPy start them alike from one seed.
    np.random.seed((seed ^ 0x5BD1E995) & 0xFFFFFFFF)
    random.seed(seed)


def seed_all(seed: int) -> None:
    """Like `seed_globals`, and also seed this rank's accelerator if that is in use."""
    seed_globals(seed)
    if not get_worker_info() and devices.in_use():
        random_state.seed_device(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from `seed` in the block, and from where they were after it."""
    of_torch, of_random = torch.default_generator.get_state(), random.getstate()
    of_numpy = numpy_state.get_global()
    device = None if get_worker_info() else random_state.device_rng()
    of_device = device and device.get()
    try:
        seed_all(seed)
        yield
    finally:
        if device:
            device.set(of_device)
        torch.default_generator.set_state(of_torch)
        random.setstate(of_random)
        numpy_state.set_global(of_numpy)


class SeededIndex(NamedTuple):
    """Arrives in a DataLoader's worker as the bare `indices`, and seeds that worker as it does.

    A worker unpickles each index just before it loads that batch. Wrapping the data set would do
    the same, but would show in `get_worker_info().dataset`.
    """

    seed: int
    indices: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, tuple(self)


def _arrive(seed: int, indices: Any) -> Any:
    seed_globals(seed)
    return indices
