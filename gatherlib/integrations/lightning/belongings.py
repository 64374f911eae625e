"""Sets back what a step has added to the user's own metrics, lists and counters."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from gatherlib.integrations.lightning import reachable
from gatherlib.integrations.torchmetrics.states import States
from gatherlib.payload.codecs import dense

_MOST_BYTES_COPIED = 256 << 20


@contextmanager
def metrics_undone(trainer: Any) -> Iterator[None]:
    """Undo what the block adds to torchmetrics metrics, also to those that it makes."""
    known = reachable.modules_of(trainer)
    try:
        with States(known).updating(None):
            yield
    finally:
        for module in set(reachable.modules_of(trainer)).difference(known):
            if isinstance(module, Metric):
                module.reset()


class Snapshot:
    """What the user's objects hold now, apart from weights and torchmetrics metrics."""

    def __init__(self, trainer: Any) -> None:
        self._parts: list[_Items | _Elements | _Attributes] = []
        room = _MOST_BYTES_COPIED
        for value in reachable.from_trainer(trainer):
            if isinstance(value, reachable.CONTAINERS):
                self._parts.append(_Items(value))
            elif _has_elements(value) and value.nbytes <= room:
                room -= value.nbytes
                self._parts.append(_Elements(value))
            elif not isinstance(value, (tuple, Tensor, np.ndarray, *reachable.METRICS)):
                self._parts += [_Attributes(value), *map(_Items, _forward_hooks_of(value))]

    def has_changed(self) -> bool:
        return any(part.has_changed() for part in self._parts)

    def restore(self) -> None:
        for part in self._parts:
            if part.has_changed():
                part.restore()


class _Items:
    def __init__(self, container: Any) -> None:
        self._container = container
        self._before: Any = dict(container) if isinstance(container, dict) else list(container)

    def has_changed(self) -> bool:
        return _differ(self._container, self._before)

    def restore(self) -> None:
        container = self._container
        if isinstance(container, dict):
            for key in container.keys() - self._before.keys():
                if not isinstance(container[key], Module):  # The other ranks may have made it too.
                    del container[key]
            for key, value in self._before.items():
                if key not in container or container[key] is not value:
                    container[key] = value
        else:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(self._before)


class _Attributes:
    def __init__(self, owner: Any) -> None:
        self._owner, self._before = owner, reachable.attributes_of(owner)

    def has_changed(self) -> bool:
        return _differ(reachable.attributes_of(self._owner), self._before)

    def restore(self) -> None:
        owner, now = self._owner, reachable.attributes_of(self._owner)
        buffers = owner._buffers if isinstance(owner, Module) else {}
        for name in now.keys() | self._before.keys():
            before = self._before.get(name)
            # A new module or buffer stays, since DDP needs the same ones on every rank.
            if before is None and (name in buffers or isinstance(now.get(name), Module)):
                continue
            if name in buffers:
                buffers[name] = before
            elif name not in self._before:
                object.__delattr__(owner, name)
            elif name not in now or now[name] is not before:
                object.__setattr__(owner, name, before)


class _Elements:
    def __init__(self, array: Any) -> None:
        is_tensor = isinstance(array, Tensor)
        self._array = array
        self._before = array.detach().to("cpu", copy=True) if is_tensor else array.copy()

    def has_changed(self) -> bool:
        if not _has_elements(self._array):
            return False
        return bytes(dense.to_bytes(self._array)) != bytes(dense.to_bytes(self._before))

    def restore(self) -> None:
        with torch.no_grad():
            self._array[...] = self._before


def _forward_hooks_of(owner: Any) -> list[Any]:
    """transformers adds some at a first call, and notes that in an attribute."""
    named = vars(owner).items() if isinstance(owner, Module) else ()
    return [x for name, x in named if name.startswith("_forward_") and isinstance(x, dict)]


def _differ(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        now, before = now.values(), before.values()
    return len(now) != len(before) or not all(map(is_, now, before))


def _has_elements(value: Any) -> bool:
    if type(value) is not Tensor:
        return type(value) is np.ndarray and dense.is_dense(value)
    # FSDP frees the memory under its views of the weights.
    return dense.is_dense(value) and not value.is_meta and value.untyped_storage().nbytes() > 0
