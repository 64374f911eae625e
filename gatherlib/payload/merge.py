"""Lays out the result before the data arrives, so that buffers land where they belong."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from gatherlib.errors import GatherError
from gatherlib.groups import Block
from gatherlib.payload import dense, plain, records, special
from gatherlib.payload.forms import Form, Layout, pad_for
from gatherlib.payload.packing import Part
from gatherlib.payload.tree import Container, Path, Tree, container_named, show, unflatten


class Announced(NamedTuple):
    """A part that is still on its way."""

    place: int
    rank: int
    layout: Layout


def count_rows(parts: Sequence[Announced]) -> dict[Path, int]:
    rows = dict.fromkeys((path for path, _ in parts[0].layout), 0)
    for part in parts:
        for path, form in part.layout:
            rows[path] += form.rows
    return rows


def dense_bytes(forms: dict[Path, Form], rows: dict[Path, int]) -> int:
    """The size of the result's tensors and arrays, padding included."""
    return sum(
        rows[path] * _row_bytes(form)
        for path, form in forms.items()
        if form.kind in ("tensor", "array")
    )


class Merge:
    """Fill each block in `targets[rank]` with that rank's bytes, then call `result`."""

    def __init__(
        self,
        parts: Sequence[Announced],
        sizes: Sequence[Sequence[int]],
        forms: dict[Path, Form],
        rows: dict[Path, int],
        pad_value: Any,
        device: torch.device | None,
    ) -> None:
        self._forms = forms
        self._columns: dict[Path, _Dense | _Objects] = {
            path: _COLUMNS[form.kind](form, rows[path], pad_for(path, pad_value), device)
            for path, form in forms.items()
            if form.buffers
        }
        self.targets: list[list[Block]] = [[] for _ in sizes]
        remaining = [iter(of_rank) for of_rank in sizes]
        for _, rank, layout in parts:
            for path, form in layout:
                if not form.buffers:
                    continue
                if form.kind == forms[path].kind:
                    self.targets[rank] += self._columns[path].reserve(form, remaining[rank], rank)
                else:  # Only a field without rows can be of another kind, and it adds nothing.
                    self.targets[rank] += _scratch(form, remaining[rank], device)

    def result(self, template: Tree) -> Any:
        tree: Tree = {}
        # Each rank gets its keys in its own order.
        for path in template if template.keys() == self._forms.keys() else self._forms:
            form, hint = self._forms[path], template.get(path)
            if form.kind == "container":
                is_ours = isinstance(hint, Container) and hint.name == form.dtype
                tree[path] = hint if is_ours else container_named(form.dtype)
            elif form.kind == "none":
                tree[path] = None
            else:
                tree[path] = self._field(path, hint)
        return unflatten(tree)

    def _field(self, path: Path, device: Any) -> Any:
        column = self._columns[path]
        try:
            value = column.finish()
        except Exception as error:  # Unpickling runs the user's code, which may raise anything.
            raise GatherError(
                f"{show(path)}{column.source} arrived, but cannot be rebuilt: {error!r}. Gather "
                "plain tensors and values, or objects whose classes every rank can import."
            ) from error
        if isinstance(device, torch.device) and isinstance(value, torch.Tensor):
            return value if value.device == device else value.to(device)
        return value


def merge_here(parts: Sequence[Part], layout: Layout, pad_value: Any, template: Tree) -> Any:
    """Join parts that are at hand, in the forms of `layout`."""
    announced = [Announced(part.place, 0, part.layout) for part in parts]
    buffers: list[Any] = [buffer for part in parts for buffer in part.buffers]
    sizes, rows = [list(map(len, buffers))], count_rows(announced)
    merge = Merge(announced, sizes, dict(layout), rows, pad_value, None)
    for target, buffer in zip(merge.targets[0], buffers, strict=True):
        target[:] = buffer
    return merge.result(template)


def _allocate(size: int, device: torch.device | None) -> Block:
    if device is None:
        return dense.allocate(size)
    return torch.empty(size, dtype=torch.uint8, device=device)


def _scratch(form: Form, sizes: Iterator[int], device: torch.device | None) -> list[Any]:
    place = device if form.on_device else None
    return [_allocate(size, place) for size in islice(sizes, form.buffers)]


def _row_bytes(form: Form) -> int:
    dtype = dense.torch_dtype(form.dtype) if form.kind == "tensor" else np.dtype(form.dtype)
    return prod(form.shape[1:]) * dtype.itemsize


class _Dense:
    """A tensor or an array of the result."""

    source = ""

    def __init__(self, form: Form, rows: int, pad_value: Any, device: torch.device | None) -> None:
        self._form, self._pad_value, self._device = form, pad_value, device
        self._shape = (rows, *form.shape[1:])
        self._row_bytes = _row_bytes(form)
        self._memory = _allocate(rows * self._row_bytes, device if form.on_device else None)
        self._next_row = 0
        self._staged: list[tuple[int, tuple[int, ...], Block]] = []

    def reserve(self, form: Form, sizes: Iterator[int], rank: int) -> list[Block]:
        """Where the next part goes."""
        row = self._next_row
        self._next_row += form.rows
        if form.shape[1:] == self._shape[1:] and form.on_device == self._form.on_device:
            start = row * self._row_bytes
            return [self._memory[start : start + next(sizes)]]
        staging = _scratch(form, sizes, self._device)
        if form.rows:
            self._staged.append((row, form.shape or (1,), staging[0]))
        return staging

    def finish(self) -> Any:
        view: Any = dense.as_tensor if self._form.kind == "tensor" else dense.as_array
        whole = view(self._memory, self._form.dtype, self._shape)
        for row, shape, staging in self._staged:
            rows = whole[row : row + shape[0]]
            if shape[1:] != self._shape[1:]:
                rows[...] = self._pad_value
            rows[tuple(map(slice, shape))] = view(staging, self._form.dtype, shape)
        return whole


class _Objects:
    """A list of the result, or a special tensor or array."""

    def __init__(self, form: Form, rows: int, pad_value: Any, device: torch.device | None) -> None:
        self._form, self._pad_value, self._is_empty = form, pad_value, not rows
        self._parts: list[tuple[int, list[Any]]] = []
        self.source = ""

    def reserve(self, form: Form, sizes: Iterator[int], rank: int) -> list[Block]:
        buffers = _scratch(form, sizes, None)
        if form.rows or (self._is_empty and form[:3] == self._form[:3]):
            self._parts.append((rank, buffers))
        return buffers

    def finish(self) -> Any:
        parts = []
        for rank, buffers in self._parts:
            self.source = f" of rank {rank}"
            parts.append((plain if self._form.kind == "plain" else records).load(buffers))
        self.source = ""
        if self._form.kind == "special":
            return special.join(parts, self._pad_value)
        rows = list(chain.from_iterable(parts))
        return tuple(rows) if self._form.dtype == "tuple" else rows


_COLUMNS: dict[str, type[_Dense | _Objects]] = {
    "tensor": _Dense,
    "array": _Dense,
    "list": _Objects,
    "plain": _Objects,
    "special": _Objects,
}
