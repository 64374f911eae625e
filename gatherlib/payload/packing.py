"""Turns a batch's fields into a layout and buffers, without the rows that are padding."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatherlib.errors import GatherError
from gatherlib.groups import Buffer
from gatherlib.payload import dense, records, special
from gatherlib.payload.forms import Form, Layout
from gatherlib.payload.tree import Container, Path, Tree, show

_NONE = Form("none")


class Part(NamedTuple):
    """One batch's data, packed. Parts are joined in the order of `place`."""

    place: int
    layout: Layout
    buffers: list[Buffer]


class Parcel(NamedTuple):
    """All that one rank brings to a gather."""

    parts: list[Part]
    template: Tree
    """How this rank wants the result: its own containers, and a device for each tensor."""


def pack(tree: Tree, place: int, rows: slice | None = None, *, keep: bool = False) -> Part:
    """Pack the given rows of each field, or all. With `keep`, copy them to the CPU."""
    layout = []
    buffers: list[Buffer] = []
    for path, node in tree.items():
        try:
            form, own = _pack_node(node, rows, keep)
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            advice = " Gather tensors, arrays, or objects that can be pickled."
            reason = error if isinstance(error, GatherError) else f"{error!r}.{advice}"
            raise GatherError(f"{show(path)} cannot be gathered: {reason}") from error
        layout.append((path, form))
        buffers += own
    return Part(place, tuple(layout), [bytearray(b) for b in buffers] if keep else buffers)


def template_of(tree: Tree, *, on_cpu: bool = False) -> Tree:
    def hint(node: Any) -> Container | torch.device | None:
        if isinstance(node, Tensor):
            return None if on_cpu or node.is_cpu else node.device
        return node if isinstance(node, Container) else None

    return {path: hint(node) for path, node in tree.items()}


def row_counts(tree: Tree) -> Iterator[tuple[Path, int | None]]:
    """Each field's number of rows: None for a single value."""
    for path, node in tree.items():
        if isinstance(node, Tensor):
            yield path, node.size(0) if node.dim() else None
        elif isinstance(node, np.ndarray):
            yield path, len(node) if node.ndim else None
        elif node is not None and not isinstance(node, Container):
            yield path, len(node) if isinstance(node, (list, tuple)) else None


def misfit(tree: Tree, samples: int | None, *, scalars: bool = False) -> str | None:
    """Describe the first field that has not one row per sample, if there is one."""
    for path, count in row_counts(tree):
        if count != samples and not (scalars and count is None):
            return f"{show(path)} " + ("is a scalar" if count is None else f"has {count} rows")
    return None


def _pack_node(node: Any, rows: slice | None, to_cpu: bool) -> tuple[Form, list[Buffer]]:
    if isinstance(node, (Tensor, np.ndarray)):
        return _pack_numeric(node, rows, to_cpu)
    if isinstance(node, Container):
        return Form("container", node.name), []
    if node is None:
        return _NONE, []
    if isinstance(node, np.generic) and not isinstance(node, (str, bytes)):
        return _pack_numeric(np.asarray(node), rows, to_cpu)
    is_rows = isinstance(node, (list, tuple))
    items = list(node if rows is None else node[rows]) if is_rows else [node]
    buffers = records.dump(items, to_cpu=to_cpu)
    sequence = "tuple" if isinstance(node, tuple) else "list"
    return Form("list", sequence, (len(items),) if is_rows else (), len(buffers)), buffers


def _pack_numeric(
    value: Tensor | dense.Array, rows: slice | None, to_cpu: bool
) -> tuple[Form, list[Buffer]]:
    if not dense.is_dense(value):
        label, shape = special.describe(value)
        if rows is not None:
            shape = (rows.stop - rows.start, *shape[1:])
        buffers = records.dump(special.lower(value, rows), to_cpu=to_cpu)
        return Form("special", label, shape, len(buffers)), buffers
    if rows is not None:
        value = value[rows]
    if isinstance(value, Tensor):
        return Form("tensor", str(value.dtype), tuple(value.shape), 1), [dense.to_bytes(value)]
    return Form("array", value.dtype.str, value.shape, 1), [dense.to_bytes(value)]
