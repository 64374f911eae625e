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

from gatherlib.loading.sources import random_state

_PLAIN_DATA = (range, list, tuple, dict, torch.Tensor, np.ndarray, TensorDataset)
_MASK = (1 << 64) - 1


def batch_seed(pass_seed: int, place: int) -> int:
    """Return a 63-bit seed. The bits are mixed, since torch and NumPy use only the low 32."""
    seed = (pass_seed + (place + 1) * 0x9E3779B97F4A7C15) & _MASK  # SplitMix64
    seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    seed = (seed ^ seed >> 27) * 0x94D049BB133111EB & _MASK
    return (seed ^ seed >> 31) >> 1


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
    np.random.seed(seed >> 31)
    random.seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from `seed` in the block, and from where they were after it."""
    of_torch, of_random = torch.default_generator.get_state(), random.getstate()
    of_numpy: Any = np.random.get_state(legacy=False)
    device = None if get_worker_info() else random_state.device_rng()
    of_device = device and device.get()
    try:
        seed_globals(seed)
        if device:
            random_state.seed_device(seed)
        yield
    finally:
        if device:
            device.set(of_device)
        torch.default_generator.set_state(of_torch)
        random.setstate(of_random)
        if of_numpy["bit_generator"] == "MT19937":  # NumPy reads a list three times as fast.
            of_numpy["state"]["key"] = of_numpy["state"]["key"].tolist()
        np.random.set_state(of_numpy)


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
