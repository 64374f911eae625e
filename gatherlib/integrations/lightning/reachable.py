"""Finds the objects in which a LightningModule, its callbacks and its data module keep things."""

import logging
from collections import deque
from collections.abc import Iterator
from functools import cache
from inspect import isroutine
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection, MetricTracker

from gatherlib.loading.sources.hidden_state import package_of
from gatherlib.payload.containers import SCALARS

CONTAINERS = (list, dict, set, deque)
METRICS = (Metric, MetricCollection, MetricTracker)

_MACHINERY = (type, ModuleType, Trainer, Logger, logging.Logger, DataLoader, Dataset)
_FRAMEWORKS = ("builtins", "deepspeed", "gatherlib", "lightning", "torch")
_RESOURCES = ("_io", "_thread", "asyncio", "multiprocessing", "queue", "socket", "threading")
_ITEMS_SAMPLED = 32
_MOST_ITEMS_SEARCHED = 10_000
_MOST_FOUND = 50_000


def from_trainer(trainer: Any) -> Iterator[Any]:
    """Yield the containers, arrays and objects, the nearest first, in one order on every rank."""
    others = [x for x in (*trainer.callbacks, trainer.datamodule) if _is_the_users(type(x))]
    return islice(_search([trainer.lightning_module, *others]), _MOST_FOUND)


def modules_of(trainer: Any) -> list[Module]:
    """Return them in one order on every rank, also those in plain dicts and in callbacks."""
    found = [*trainer.lightning_module.modules(), *from_trainer(trainer)]
    return list({id(x): x for x in found if isinstance(x, Module)}.values())


def attributes_of(owner: Any) -> dict[str, Any]:
    """Return those that are the user's data, with a module's buffers."""
    found = {name: getattr(owner, name) for name in _slots(type(owner)) if hasattr(owner, name)}
    found |= getattr(owner, "__dict__", {})
    if isinstance(owner, Module):
        found = {name: x for name, x in found.items() if name not in _of_every_module()}
        found |= owner._buffers
    return {name: x for name, x in found.items() if not isroutine(x)}


def _search(roots: list[Any]) -> Iterator[Any]:
    waiting, seen = deque(roots), {id(root): root for root in roots}
    while waiting:
        yield (value := waiting.popleft())
        for part in _parts_of(value):
            if type(part) not in SCALARS and id(part) not in seen:
                seen[id(part)] = part
                if _may_keep_results(part):
                    waiting.append(part)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, (Tensor, np.ndarray, set)):
        return []
    if isinstance(value, dict):
        return _in_order(value) if len(value) <= _MOST_ITEMS_SEARCHED else []
    if isinstance(value, (list, tuple, deque)):
        is_flat = SCALARS.issuperset(map(type, islice(value, _ITEMS_SAMPLED)))  # Such as token ids
        return [] if is_flat or len(value) > _MOST_ITEMS_SEARCHED else list(value)
    children = list(value.children()) if isinstance(value, Module) else []
    if isinstance(value, METRICS):
        return children
    return children + _in_order(attributes_of(value)) + _containers_of_class(type(value))


def _may_keep_results(value: Any) -> bool:
    if isinstance(value, (*CONTAINERS, tuple, Tensor, np.ndarray, Module)):
        return True
    if isinstance(value, _MACHINERY) or not _is_the_users(type(value)):
        return False
    # What has a file, a lock or a thread does more than keep data, and cannot be set back.
    held = [value, *attributes_of(value).values()]
    return not any(package_of(type(x)) in _RESOURCES for x in held)


def _in_order(items: dict[Any, Any]) -> list[Any]:
    return [items[key] for key in sorted(items, key=repr)]


def _containers_of_class(cls: type) -> list[Any]:
    named = (pair for x in cls.__mro__ if _is_the_users(x) for pair in vars(x).items())
    return [x for name, x in named if isinstance(x, CONTAINERS) and not name.startswith("__")]


def _is_the_users(cls: type) -> bool:
    """That includes the classes of libraries such as MONAI."""
    return package_of(cls) not in _FRAMEWORKS


def _slots(cls: type) -> list[str]:
    named = (pair for x in cls.__mro__ if "__slots__" in vars(x) for pair in vars(x).items())
    return [name for name, x in named if type(x) is MemberDescriptorType]


@cache
def _of_every_module() -> set[str]:
    return set(vars(LightningModule()))
