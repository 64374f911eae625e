"""Takes nested data apart into fields, and puts it together again."""

import dataclasses
import pkgutil
import sys
from collections import UserDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from gatherlib.errors import GatherError

MAX_DEPTH = 64

Path: TypeAlias = tuple[Hashable, ...]

Tree: TypeAlias = dict[Path, Any]
"""A `Container` or a field for each path, parents before their children."""


class Rows(list[Any]):
    """Marks a list of tensors as one tensor per sample. It comes back as a plain list.

    >>> import torch, gatherlib
    >>> gatherlib.gather(Rows([torch.zeros(2), torch.ones(1)]))
    [tensor([0., 0.]), tensor([1.])]
    """


class Container(NamedTuple):
    """A dict, tuple or dataclass without its contents."""

    name: str
    build: Callable[[dict[Any, Any]], Any]


def flatten(data: Any, samples: int | None) -> Tree:
    """Split `data` into containers and fields. `samples` is the batch's size, where known."""
    tree: Tree = {}
    _visit(data, (), samples, tree)
    return tree


def unflatten(tree: Tree) -> Any:
    """The inverse of `flatten`."""
    children: dict[Path, list[tuple[Hashable, Any]]] = {}
    for path, node in reversed(tree.items()):
        if isinstance(node, Container):
            try:
                node = node.build(dict(reversed(children.pop(path, []))))
            except (TypeError, ValueError) as error:
                raise GatherError(
                    f"{show(path)} is a {node.name}, which cannot be built from its items "
                    f"({error}). Gather a dict, tuple or dataclass instead."
                ) from error
        if path:
            children.setdefault(path[:-1], []).append((path[-1], node))
    return node


def show(path: Path) -> str:
    """
    >>> show(("logits", 0))
    "data['logits'][0]"
    """
    return "data" + "".join(f"[{key!r}]" for key in path)


def container_named(name: str) -> Container:
    """The container for a type that only other ranks have seen."""
    try:
        return _container(pkgutil.resolve_name(name))
    except (AttributeError, ImportError, ValueError) as error:
        raise GatherError(
            f"This rank had no batch, and cannot import {name} to build the result. "
            "Define that class at the top level of a module."
        ) from error


def known_containers(names: Iterable[tuple[Path, str]]) -> Tree:
    """Containers for class names from a file, which must not make us import or call anything.

    A class is used if it is loaded and is plainly a container. The others become dicts or tuples.
    """
    tree: Tree = {}
    for path, name in names:
        module, _, qualified = name.partition(":")
        cls: Any = sys.modules.get(module)
        for attribute in qualified.split("."):
            cls = getattr(cls, "__dict__", {}).get(attribute)
        is_container = isinstance(cls, type) and (
            issubclass(cls, (dict, list, tuple, UserDict)) or dataclasses.is_dataclass(cls)
        )
        tree[path] = Container(name, _container(cls).build if is_container else _dict_or_tuple)
    return tree


def _dict_or_tuple(items: dict[Any, Any]) -> Any:
    return tuple(items.values()) if list(items) == list(range(len(items))) else items


def _visit(value: Any, path: Path, samples: int | None, tree: Tree) -> None:
    children = None if isinstance(value, Tensor) else _children(value, path, samples)
    if children is None:
        tree[path] = value
        return
    if len(path) == MAX_DEPTH:
        raise GatherError(
            f"{show(path[:3])}... is nested more than {MAX_DEPTH} deep, or contains itself. "
            "Gather a flatter structure."
        )
    tree[path] = _container_of(value)
    for key, child in children:
        if type(child) is Tensor:
            tree[(*path, key)] = child
        else:
            _visit(child, (*path, key), samples, tree)


def _children(value: Any, path: Path, samples: int | None) -> Iterable[tuple[Any, Any]] | None:
    """The keys and children of a container, or None for a field."""
    if type(value) is dict:
        return value.items()
    if isinstance(value, list):
        if isinstance(value, Rows) or not value:
            return None
        if not all(isinstance(v, Tensor) or _is_collated_text(v, samples) for v in value):
            return None
        if not (tensors := [v for v in value if isinstance(v, Tensor)]):
            return None
        _check_list_of_fields(tensors, path, samples)
        return enumerate(value)
    if isinstance(value, tuple):
        if hasattr(value, "_fields"):
            return zip(value._fields, value, strict=True)
        return None if _is_collated_text(value, samples) else enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def _is_collated_text(value: Any, samples: int | None) -> bool:
    """default_collate makes a tuple, not a list, of the strings in tuple samples."""
    is_column = type(value) is tuple and len(value) == samples
    return is_column and all(isinstance(item, (str, bytes)) for item in value)


def _check_list_of_fields(tensors: list[Tensor], path: Path, samples: int | None) -> None:
    counts = [tensor.size(0) if tensor.dim() else None for tensor in tensors]
    expected = counts[0] if samples is None else samples
    if expected is None or any(count != expected for count in counts):
        found = ", ".join("a scalar" if n is None else f"{n} rows" for n in counts[:8])
        raise GatherError(
            f"{show(path)} is a list of tensors, which stands for a list of fields with one row "
            f"per sample{'' if samples is None else f' ({samples})'}, but it holds: {found}. "
            "For one tensor per sample, pass `gatherlib.Rows(items)`. "
            "For fields of other lengths, pass a tuple."
        )


def _container_of(value: Any) -> Container:
    cls: Any = type(value)
    container = _container(cls)
    if cls is defaultdict:
        return container._replace(build=partial(defaultdict, value.default_factory))
    return container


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
    instance = object.__new__(cls)
    for name, value in items.items():
        object.__setattr__(instance, name, value)
    return instance
