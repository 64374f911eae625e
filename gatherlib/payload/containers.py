"""Dicts, lists, tuples and dataclasses: what they hold, and how they are built again."""

import copy
import dataclasses
import pkgutil
import sys
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import lru_cache, partial
from numbers import Real
from typing import Any, NamedTuple

from torch.nn.utils.rnn import PackedSequence

from gatherlib.errors import ArgumentError, GatherError

SCALARS = frozenset({int, float, str, bytes, bool, type(None)})
"""The types that hold nothing, and cannot be changed."""


class Container(NamedTuple):
    """A container without its contents."""

    name: str
    """Its class, as `module:name`."""
    build: Callable[[dict[Any, Any]], Any]
    """Makes one from a value for each key."""


class Fields(list[Any]):
    """Marks a list as one of fields, whatever their lengths. It comes back as a plain list."""


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's keys and values, or None if `value` is no container."""
    if isinstance(value, (list, tuple)):
        names = getattr(value, "_fields", None)
        return zip(names, value, strict=True) if names else enumerate(value)
    if isinstance(value, (dict, Mapping)):
        return value.items()
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def of_class(value: Any) -> Container:
    """Build a new instance of the class of `value`, which keeps nothing of `value` alive."""
    cls: Any = type(value)
    if cls is Fields:
        return _container(list)
    if cls is defaultdict:
        return _container(cls)._replace(build=partial(defaultdict, value.default_factory))
    return _container(cls)


def of_stateless(value: Any) -> Container:
    """Like `of_class`. Raises ArgumentError if `value` is more than its items."""
    container = of_class(value)
    if type(value) in (dict, list, tuple):
        return container
    if isinstance(value, PackedSequence) or hasattr(value, "__torch_function__"):
        raise has_state(value, "a layout of its own")
    items = dict(children(value) or ())
    others = {
        name: held
        for name, held in getattr(value, "__dict__", {}).items()
        if not (
            name.startswith("_")
            or name in items
            or (type(held) is dict and held.keys() == items.keys())
        )
    }
    if others:
        try:
            rebuilt = vars(container.build(items))
        except (TypeError, ValueError):
            rebuilt = {}
        for name, held in others.items():
            again = rebuilt.get(name, rebuilt)
            if again is not held and not (isinstance(held, (Real, str, tuple)) and again == held):
                raise has_state(value, f"the attribute `{name}`")
    return container


def has_state(value: Any, state: str) -> ArgumentError:
    return ArgumentError(
        f"A {type(value).__name__} has {state}, which joining would lose. Gather a dict of plain "
        "tensors, or one such value for each sample in `gatherlib.Rows(items)`."
    )


def of_copy(value: Any) -> Container:
    """Build a copy of `value`, which keeps whatever it holds beside its items."""
    if type(value) in (dict, list) or isinstance(value, tuple):
        return of_class(value)
    return of_class(value)._replace(build=partial(_refilled_copy, value))


def imported(name: str) -> Container:
    """The container for a class that only other ranks have seen."""
    try:
        return _container(pkgutil.resolve_name(name))
    except (AttributeError, ImportError, ValueError) as error:
        raise GatherError(
            f"This rank had no batch, and cannot import {name} to build the result. "
            "Define that class at the top level of a module."
        ) from error


def already_loaded(name: str) -> Container:
    """The container for a name from a file, which must not make us import or call anything.

    A class is used if it is loaded and is plainly a container. The others become dicts or tuples.
    """
    module, _, qualified = name.partition(":")
    cls: Any = sys.modules.get(module)
    for attribute in qualified.split("."):
        cls = getattr(cls, "__dict__", {}).get(attribute)
    is_container = isinstance(cls, type) and (
        issubclass(cls, (dict, list, tuple, UserDict)) or dataclasses.is_dataclass(cls)
    )
    return Container(name, _container(cls).build if is_container else _dict_or_tuple)


def _dict_or_tuple(items: dict[Any, Any]) -> Any:
    return tuple(items.values()) if list(items) == list(range(len(items))) else items


@lru_cache(maxsize=256)
def _container(cls: Any) -> Container:
    return Container(f"{cls.__module__}:{cls.__qualname__}", partial(_build, cls))


def _build(cls: Any, items: dict[Any, Any]) -> Any:
    if cls is dict:
        return items
    if issubclass(cls, (tuple, list)):
        return cls._make(items.values()) if hasattr(cls, "_make") else cls(items.values())
    if issubclass(cls, defaultdict):
        return cls(None, items)
    if issubclass(cls, Mapping):
        # A Hugging Face output is a dataclass too, and may have been given further keys.
        fields = getattr(cls, "__dataclass_fields__", None)
        mapping = cls(**{k: items[k] for k in items if k in fields}) if fields else cls(items)
        for key in items.keys() - mapping.keys() if fields else ():
            mapping[key] = items[key]
        if mapping.keys() != items.keys() or any(
            mapping[key] is None and value is not None for key, value in items.items()
        ):
            raise TypeError("its constructor does not take a dict")
        return mapping
    # Not through __init__: a __post_init__ would run again on values that it has already changed.
    return _filled(object.__new__(cls), items)


def _refilled_copy(model: Any, items: dict[Any, Any]) -> Any:
    if isinstance(model, Mapping) and not isinstance(model, MutableMapping):
        return model
    return _filled(copy.copy(model), items)


def _filled(instance: Any, items: dict[Any, Any]) -> Any:
    for key, value in items.items():
        if isinstance(instance, (list, Mapping)):
            instance[key] = value  # type: ignore[index]
        else:
            object.__setattr__(instance, key, value)  # A dataclass may be frozen.
    return instance
