"""What a LightningModule and its callbacks keep by themselves: metrics, lists and counters."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache, partial
from io import IOBase
from logging import Logger
from numbers import Number
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any
from zlib import crc32

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from gatherlib.integrations.torchmetrics.states import States
from gatherlib.payload.codecs import dense

_CONTAINERS = (list, dict, set, deque)
_PLAIN = (*_CONTAINERS, tuple, Tensor, np.ndarray, np.generic, Number, str, type(None))
_SETTINGS = (Enum, FunctionType, Logger, Module, PurePath, torch.device, torch.dtype)
_MOST_ITEMS_SEARCHED = 10_000
_MOST_BYTES_OUTLINED = 1 << 20
_MOST_BYTES_COPIED = 256 << 20


def modules_of(trainer: Any) -> list[Module]:
    """Return them in one order on every rank, also those in plain dicts and in callbacks."""
    roots = [trainer.lightning_module, *(x for x in _held(trainer) if isinstance(x, Module))]
    return list({id(part): part for root in roots for part in root.modules()}.values())


@contextmanager
def undone(trainer: Any) -> Iterator[None]:
    """Undo what the block adds to metrics and to plain attributes."""
    known, budget = modules_of(trainer), _MOST_BYTES_COPIED
    restorers: list[Callable[[], None]] = []
    for owner in _owners(trainer):
        restorers.append(partial(_restore_attributes, owner, _attributes(owner)))
    for value in _held(trainer):
        if isinstance(value, _CONTAINERS):
            restorers.append(partial(_refill, value, value.copy()))
        elif _is_array(value) and value.nbytes <= budget:
            budget -= value.nbytes
            restorers.append(_restorer_of_array(value))
    try:
        with States(known).updating(None):
            yield
    finally:
        for module in set(modules_of(trainer)).difference(known):
            if isinstance(module, Metric):
                module.reset()
        for restore in restorers:
            restore()


def outline(trainer: Any) -> list[Any]:
    """Return something that differs once a list has grown, or a counter or a tensor has changed."""
    return [_outline_of(value) for value in _held(trainer)]


def _outline_of(value: Any) -> Any:
    if isinstance(value, _CONTAINERS):
        return len(value)
    if _is_array(value):
        return crc32(dense.to_bytes(value)) if value.nbytes <= _MOST_BYTES_OUTLINED else id(value)
    return repr(value) if isinstance(value, (Number, np.generic)) else None


def _owners(trainer: Any) -> list[Any]:
    callbacks = [x for x in trainer.callbacks if not type(x).__module__.startswith("lightning.")]
    return [trainer.lightning_module, *callbacks]


def _held(trainer: Any) -> Iterator[Any]:
    waiting = deque(x for owner in _owners(trainer) for x in _in_order(_attributes(owner)))
    waiting += trainer.lightning_module.children()
    seen = {}
    while waiting:
        value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, (list, tuple, deque, dict)):
            if len(value) <= _MOST_ITEMS_SEARCHED:
                waiting += _in_order(value) if isinstance(value, dict) else value
        elif isinstance(value, Module):
            waiting += [vars(value)] if _is_meter(value) else value.children()
        elif _is_plain_object(value):
            waiting.append(vars(value))


def _in_order(items: dict[Any, Any]) -> list[Any]:
    return [items[key] for key in sorted(items, key=repr)]


def _is_meter(module: Module) -> bool:
    """Whether it has no weights, and so may be there to count. `States` looks after Metrics."""
    package = type(module).__module__.partition(".")[0]
    if isinstance(module, Metric) or package in ("torch", "torchmetrics"):
        return False
    # The first FSDP takes the weights out of the modules that have some.
    has_flat_weights = getattr(module, "_fsdp_use_orig_params", None) is False
    return not has_flat_weights and next(module.parameters(), None) is None


def _is_plain_object(value: Any, depth: int = 3) -> bool:
    """Such as a meter, or a metric of MONAI's. What has a file or a lock holds more than data."""
    held = getattr(value, "__dict__", None)
    if type(held) is not dict or isinstance(value, (*_PLAIN, *_SETTINGS, IOBase, ModuleType)):
        return False
    return depth > 0 and all(
        isinstance(x, (*_PLAIN, *_SETTINGS)) or _is_plain_object(x, depth - 1)
        for x in held.values()
    )


def _attributes(owner: Any) -> dict[str, Any]:
    attributes = {name: x for name, x in vars(owner).items() if name not in _lightnings_own()}
    return attributes | getattr(owner, "_buffers", {})


@cache
def _lightnings_own() -> set[str]:
    return set(vars(LightningModule()))


def _restore_attributes(owner: Any, before: dict[str, Any]) -> None:
    for name, value in before.items():
        now = getattr(owner, name, None)
        if now is not value and not isinstance(now, Module):
            setattr(owner, name, value)


def _refill(container: Any, before: Any) -> None:
    made = {}  # A metric that was made for a key stays, since the other ranks may have one too.
    if isinstance(container, dict):
        made = {key: x for key, x in container.items() if isinstance(x, Module)}
    is_same = len(container) == len(before) and all(
        now is then for now, then in zip(_items(container), _items(before), strict=True)
    )
    if not is_same:
        container.clear()
        if isinstance(container, dict):
            for key, value in (dict(before) | made).items():
                container[key] = value
        else:
            container.update(before) if isinstance(container, set) else container.extend(before)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _is_array(value: Any) -> bool:
    has_values = type(value) is np.ndarray or (type(value) is Tensor and not value.is_meta)
    return has_values and dense.is_dense(value)


def _restorer_of_array(array: Any) -> Callable[[], None]:
    before = array.clone() if isinstance(array, Tensor) else array.copy()

    def restore() -> None:
        if dense.to_bytes(array) != dense.to_bytes(before):
            with torch.no_grad():
                array[...] = before

    return restore
