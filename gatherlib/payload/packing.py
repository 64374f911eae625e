"""Turns a batch's fields into a layout and buffers, without the rows that are padding."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gatherlib.errors import GatherError
from gatherlib.groups import Block
from gatherlib.payload import dense, plain, records, special
from gatherlib.payload.forms import Form, Layout
from gatherlib.payload.tree import Container, Path, Tree, flatten, show, unflatten

Keep: TypeAlias = Literal["memory", "disk"] | None

_PIECE_BYTES = 32 << 20
_NONE = Form("none")
_CPU = torch.device("cpu")


class Part(NamedTuple):
    """One batch's data, packed. Parts are joined in the order of `place`."""

    place: int
    layout: Layout
    buffers: list[Block]

    @property
    def size(self) -> int:
        return sum(map(len, self.buffers))


class Parcel(NamedTuple):
    """All that one rank brings to a gather."""

    parts: list[Part]
    template: Tree
    """How this rank wants the result: its own containers, and a device for each tensor."""


def pack(
    tree: Tree,
    place: int,
    rows: slice | None = None,
    direct: torch.device | None = None,
    keep: Keep = None,
) -> Part:
    """Pack the given rows of each field, or all.

    Tensors on the device `direct` stay there. With `keep`, everything is copied to the CPU,
    and for the disk nothing is pickled.
    """
    layout = []
    buffers: list[Any] = []
    for path, node in tree.items():
        try:
            if keep == "disk" and path and type(path[-1]) not in (str, int):
                raise plain.unstorable(f"a key of type {type(path[-1]).__name__}")
            form, own = _pack_node(node, rows, direct, keep)
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            advice = " Gather tensors, arrays, or objects that can be pickled."
            reason = error if isinstance(error, GatherError) else f"{error!r}.{advice}"
            raise GatherError(f"{show(path)} cannot be gathered: {reason}") from error
        layout.append((path, form))
        buffers += own
    return Part(place, tuple(layout), list(map(bytearray, buffers)) if keep else buffers)


def in_pieces(sizes: dict[int, int]) -> Iterator[list[int]]:
    """Cut the places of a pass, given with their sizes, into runs that are easy to hold."""
    places: list[int] = []
    held = 0
    for place in sorted(sizes):
        if places and held + sizes[place] > _PIECE_BYTES:
            yield places
            places, held = [], 0
        places.append(place)
        held += sizes[place]
    if places:
        yield places


def template_of(tree: Tree, *, on_cpu: bool = False) -> Tree:
    def hint(node: Any) -> Container | torch.device | None:
        if isinstance(node, Tensor):
            return _CPU if on_cpu else node.device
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


def common_rows(batch: Any) -> int | None:
    """The number of rows, if all of a batch's fields have the same."""
    try:
        counts = [count for _, count in row_counts(flatten(_fields_of(batch), None)) if count]
        # Once the size is known, a tuple of so many strings counts as rows.
        rows = counts[0] if counts else None
        return None if misfit(flatten(_fields_of(batch), rows), rows) else rows
    except GatherError:  # A list of tensors of different lengths
        return None


def select_rows(batch: Any, rows: list[int], samples: int | None) -> Any:
    """`batch` with the given rows of each field that has one row per sample."""
    fields = _fields_of(batch)
    tree = flatten(fields, samples)
    for path, count in list(row_counts(tree)):
        if count == samples:
            node = tree[path]
            is_list = isinstance(node, (list, tuple))
            tree[path] = type(node)(node[row] for row in rows) if is_list else node[rows]
    return unflatten(tree) if fields is batch else list(unflatten(tree))


def _fields_of(batch: Any) -> Any:
    """A batch's top-level list of fields, as default_collate makes it, as a tuple."""
    is_fields = isinstance(batch, list) and any(isinstance(field, Tensor) for field in batch)
    return tuple(batch) if is_fields else batch


def misfit(tree: Tree, samples: int | None, *, scalars: bool = False) -> str | None:
    """Describe the first field that has not one row per sample, if there is one."""
    for path, count in row_counts(tree):
        if count != samples and not (scalars and count in (None, 1)):
            return f"{show(path)} " + ("is a scalar" if count is None else f"has {count} rows")
    return None


def _pack_node(
    node: Any, rows: slice | None, direct: torch.device | None, keep: Keep
) -> tuple[Form, Sequence[Block]]:
    if type(node) is Tensor and rows is None and direct is None and dense.is_dense(node):
        return _tensor_form(node.dtype, node.shape, False), (dense.to_bytes(node),)
    if isinstance(node, Container):
        return _container_form(node.name), ()
    if node is None:
        return _NONE, ()
    if isinstance(node, Tensor):
        if type(node) is not Tensor:
            node = dense.plain_tensor(node)
    elif isinstance(node, np.generic) and not isinstance(node, (str, bytes)):
        node = np.asarray(node)
    elif not isinstance(node, np.ndarray):
        is_rows = isinstance(node, (list, tuple))
        items = list(node if rows is None else node[rows]) if is_rows else [node]
        sequence = "tuple" if isinstance(node, tuple) else "list"
        return _as_objects(Form("list", sequence, (len(items),) if is_rows else ()), items, keep)
    if not dense.is_dense(node):
        label, shape = special.describe(node)
        if rows is not None:
            shape = (rows.stop - rows.start, *shape[1:])
        return _as_objects(Form("special", label, shape), special.lower(node, rows), keep)
    if rows is not None:
        node = node[rows]
    if not isinstance(node, Tensor):
        return Form("array", node.dtype.str, node.shape, 1), [dense.to_bytes(node)]
    stays = direct is not None and node.device == direct
    form = _tensor_form(node.dtype, node.shape, stays)
    return form, [dense.to_flat_tensor(node) if stays else dense.to_bytes(node)]


@lru_cache(maxsize=1024)
def _tensor_form(dtype: torch.dtype, shape: torch.Size, on_device: bool) -> Form:
    return Form("tensor", str(dtype), tuple(shape), 1, on_device)


@lru_cache(maxsize=256)
def _container_form(name: str) -> Form:
    return Form("container", name)


def _as_objects(form: Form, value: Any, keep: Keep) -> tuple[Form, Sequence[Block]]:
    if keep == "disk":
        if form.kind == "special":
            raise plain.unstorable(f"a {form.dtype}")
        stored = plain.dump(value)
        return Form("plain", form.dtype, form.shape, len(stored)), stored
    buffers, classes = records.dump(value, to_cpu=bool(keep))
    return Form(*form[:3], len(buffers), False, tuple(sorted(classes))), buffers
