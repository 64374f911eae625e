"""The one walker over nested data. It takes data apart into fields, and puts it together again."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from torch import Tensor

from gatherlib.errors import ArgumentError
from gatherlib.payload import containers
from gatherlib.payload.containers import Container

MAX_DEPTH = 64

Path: TypeAlias = tuple[Hashable, ...]
"""The keys that lead from the root to one node."""

Tree: TypeAlias = dict[Path, Any]
"""A `Container` or a field for each path, parents before their children."""

IsField: TypeAlias = Callable[[Any, Path], bool]
"""Whether a container is to be left whole. What is no container is always a field."""

Describe: TypeAlias = Callable[[Any], Container]


def flatten(data: Any, is_field: IsField, describe: Describe = containers.of_class) -> Tree:
    """Split `data` into containers and fields. Raises ArgumentError if it is nested too deep."""
    tree: Tree = {}
    _visit(data, (), is_field, describe, tree)
    return tree


def unflatten(tree: Tree) -> Any:
    """The inverse of `flatten`."""
    children: dict[Path, list[tuple[Hashable, Any]]] = {}
    for path, node in reversed(tree.items()):
        if isinstance(node, Container):
            try:
                node = node.build(dict(reversed(children.pop(path, []))))
            except ArgumentError:
                raise
            except (TypeError, ValueError) as error:
                raise ArgumentError(
                    f"{show(path)} is a {node.name}, which cannot be built from its items "
                    f"({error}). Gather a dict, tuple or dataclass instead."
                ) from error
        if path:
            children.setdefault(path[:-1], []).append((path[-1], node))
    return node


def map_fields(
    function: Callable[[Any], Any],
    data: Any,
    is_field: IsField = lambda value, path: False,
    describe: Describe = containers.of_copy,
) -> Any:
    """Return `data` with `function` applied to each field, in new containers.

    >>> map_fields(abs, {"a": [-1, (-2,)]})
    {'a': [1, (2,)]}
    """
    tree = flatten(data, is_field, describe)
    return unflatten({p: x if type(x) is Container else function(x) for p, x in tree.items()})


def show(path: Path, root: str = "data") -> str:
    """Spell a path for a message, as in `data['logits'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def _visit(value: Any, path: Path, is_field: IsField, describe: Describe, tree: Tree) -> None:
    children = None if isinstance(value, Tensor) else containers.children(value)
    if children is None or is_field(value, path):
        tree[path] = value
        return
    if len(path) == MAX_DEPTH:
        raise ArgumentError(
            f"{show(path[:3])}... is nested more than {MAX_DEPTH} deep, or contains itself. "
            "Gather a flatter structure."
        )
    tree[path] = describe(value)
    for key, child in children:
        if type(child) is Tensor:  # The commonest case, without a call
            tree[(*path, key)] = child
        else:
            _visit(child, (*path, key), is_field, describe, tree)
