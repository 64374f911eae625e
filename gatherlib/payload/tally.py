"""The sums of a whole nest of fields, by key, and how several ranks' are put together."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.payload import containers
from gatherlib.payload.containers import Container
from gatherlib.payload.rows import row_counts
from gatherlib.payload.totals import Exact, Total, as_term, combined
from gatherlib.payload.tree import Path, Tree, show, unflatten

_DICT = containers.of_class({})


class Node(NamedTuple):
    """One path of a tally, as it travels and is stored."""

    first_seen: tuple[int, int]
    """Sorted by it, keys are in the order in which one process would meet them."""
    content: Any
    """A container's name, or an `Exact`."""


class Tally:
    def __init__(self) -> None:
        self._nodes: dict[Path, Container | Total] = {}
        self._first_seen: dict[Path, tuple[int, int]] = {}

    def add(self, tree: Tree, place: int) -> None:
        """Add each field whole. Raises ArgumentError, and adds nothing, if one does not fit."""
        self._add_terms(
            [(path, *_term(path, node)) for path, node in tree.items() if node is not None], place
        )

    def add_rows(
        self, tree: Tree, keys: Sequence[Hashable] | None, rows: int | None, place: int
    ) -> None:
        """Add the first `rows` of each field, or all, each under its key if there are `keys`."""
        fields = dict(row_counts(tree))
        rows = max([count or 0 for count in fields.values()], default=0) if rows is None else rows
        terms: list[tuple[Path, Any, str]] = [] if keys is None else [((), _DICT, "")]
        for path, node in tree.items():
            if node is None:
                continue
            column = _rows_of(path, node) if path in fields else [(node, "")] * rows
            for row in range(rows):
                terms.append((path if keys is None else (keys[row], *path), *column[row]))
        self._add_terms(terms, place)

    def nodes(self) -> dict[Path, Node]:
        return {
            path: Node(self._first_seen[path], node.exact() if type(node) is Total else node.name)  # type: ignore[union-attr]
            for path, node in self._nodes.items()
        }

    def containers(self) -> dict[str, Container]:
        return {node.name: node for node in self._nodes.values() if type(node) is Container}

    def _add_terms(self, terms: list[tuple[Path, Any, str]], place: int) -> None:
        nodes = self._nodes
        new: dict[Path, Any] = {}
        for path, term, kind in terms:
            known: Any = nodes.get(path) or new.get(path)
            shape = getattr(term, "shape", ()) if kind else None
            if known is None:
                new[path] = term if shape is None else Total(tuple(shape))
            elif (earlier := getattr(known, "shape", None)) != shape:
                found = f"\n  earlier: {_describe(earlier)}\n  now: {_describe(shape)}"
                raise ArgumentError(_conflict(path, found))
        for path, node in new.items():
            nodes[path], self._first_seen[path] = node, (place, len(nodes))
        for path, term, kind in terms:
            if kind:
                nodes[path].add(term, kind)  # type: ignore[union-attr]


def merged(
    tallies: Sequence[Mapping[Path, Node]],
    attribute: Callable[[list[tuple[int, str]]], str],
    error: type[GatherError],
) -> dict[Path, Node]:
    """Return the sum of tallies. Raises `error` if they have other shapes at one path."""
    found: dict[Path, list[tuple[int, Node]]] = {}
    for number, tally in enumerate(tallies):
        for path, node in tally.items():
            found.setdefault(path, []).append((number, node))
    result = {}
    for path, numbered in found.items():
        contents = [node.content for _, node in numbered]
        shapes = [(number, getattr(node.content, "shape", None)) for number, node in numbered]
        if len({shape for _, shape in shapes}) > 1:
            raise error(_conflict(path, attribute([(n, _describe(shape)) for n, shape in shapes])))
        content = contents[0] if type(contents[0]) is str else combined(contents)
        result[path] = Node(min(node.first_seen for _, node in numbered), content)
    return result


def as_data(nodes: Mapping[Path, Node], container_named: Callable[[str], Container]) -> Any:
    """Return the nest that was added, with its sums. With nothing added, `{}`."""
    paths = sorted(nodes, key=lambda path: (len(path), nodes[path].first_seen))
    tree = {
        path: container_named(content) if type(content) is str else content.value()
        for path in paths
        for content in [nodes[path].content]
    }
    return unflatten(tree) if tree else {}


def size_of(nodes: Mapping[Path, Node]) -> int:
    """Return about the bytes that they take."""
    return sum(100 + 24 * math.prod(getattr(node.content, "shape", ())) for node in nodes.values())


def as_plain(nodes: Mapping[Path, Node]) -> list[Any]:
    """Return lists, tuples, numbers and arrays, which a folder can hold."""
    return [(path, seen, x if type(x) is str else tuple(x)) for path, (seen, x) in nodes.items()]


def from_plain(rows: list[Any]) -> dict[Path, Node]:
    return {path: Node(seen, x if type(x) is str else Exact(*x)) for path, seen, x in rows}


def _term(path: Path, node: Any) -> tuple[Any, str]:
    if type(node) is Container:
        return node, ""
    try:
        return as_term(node)
    except ArgumentError as error:
        raise ArgumentError(f"{show(path)} {error}") from None


def _rows_of(path: Path, field: Any) -> list[tuple[Any, str]]:
    if not isinstance(field, (Tensor, np.ndarray)):
        return [_term(path, item) for item in field]
    whole, kind = _term(path, field)
    return [(row, kind) for row in whole.unbind()]


def _describe(shape: Sequence[int] | None) -> str:
    return "a container" if shape is None else f"shape {tuple(shape)}"


def _conflict(path: Path, found: str) -> str:
    return (
        f"{show(path)} cannot be summed, since its shapes differ:{found}\n"
        "Give it one shape in every batch, as with `minlength=` for `bincount`. If it has a value "
        "for each sample, sum those first, or pass `by=`."
    )
