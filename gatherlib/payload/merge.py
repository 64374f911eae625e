"""Lays out the result before the data arrives, so that buffers land where they belong."""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from gatherlib.errors import GatherError
from gatherlib.groups import Buffer
from gatherlib.payload import dense, records, special
from gatherlib.payload.forms import Form, Layout, pad_for
from gatherlib.payload.tree import Container, Path, Tree, container_named, show, unflatten


class Announced(NamedTuple):
    """A part that is still on its way."""

    place: int
    rank: int
    layout: Layout


class Merge:
    """Fill each buffer in `targets[rank]` with that rank's bytes, then call `result`."""

    def __init__(
        self,
        parts: Sequence[Announced],
        sizes: Sequence[Sequence[int]],
        forms: dict[Path, Form],
        pad_value: Any,
    ) -> None:
        self._forms = forms
        rows = dict.fromkeys(forms, 0)
        for part in parts:
            for path, form in part.layout:
                rows[path] += form.rows
        self._columns = {
            path: _COLUMNS[form.kind](form, rows[path], pad_for(path, pad_value))
            for path, form in forms.items()
            if form.buffers
        }
        self.targets: list[list[Buffer]] = [[] for _ in sizes]
        remaining = [iter(of_rank) for of_rank in sizes]
        for _, rank, layout in parts:
            for path, form in layout:
                if form.buffers:
                    column = self._columns[path]
                    # Only a field without rows can be of another kind, and it adds nothing.
                    reserve = column.reserve if form.kind == forms[path].kind else _scratch
                    self.targets[rank] += reserve(form, remaining[rank])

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
        try:
            value = self._columns[path].finish()
        except Exception as error:  # Unpickling runs the user's code, which may raise anything.
            raise GatherError(
                f"{show(path)} arrived, but cannot be rebuilt: {error!r}. Gather plain tensors "
                "and values, or objects whose classes every rank can import."
            ) from error
        if isinstance(device, torch.device) and isinstance(value, torch.Tensor):
            return value.to(device)
        return value


class _Column(Protocol):
    """One field of the result."""

    def __init__(self, form: Form, rows: int, pad_value: Any) -> None: ...

    def reserve(self, form: Form, sizes: Iterator[int]) -> list[Buffer]:
        """Where the buffers of the next part go."""

    def finish(self) -> Any: ...


def _scratch(form: Form, sizes: Iterator[int]) -> list[Buffer]:
    return [dense.allocate(size) for size in islice(sizes, form.buffers)]


class _Dense:
    def __init__(self, form: Form, rows: int, pad_value: Any) -> None:
        self._form, self._pad_value = form, pad_value
        self._shape = (rows, *form.shape[1:])
        is_tensor = form.kind == "tensor"
        self._view: Any = dense.as_tensor if is_tensor else dense.as_array
        dtype = dense.torch_dtype(form.dtype) if is_tensor else np.dtype(form.dtype)
        self._row_bytes = prod(self._shape[1:]) * dtype.itemsize
        self._memory = dense.allocate(rows * self._row_bytes)
        self._next_row = 0
        self._narrow: list[tuple[int, tuple[int, ...], Buffer]] = []

    def reserve(self, form: Form, sizes: Iterator[int]) -> list[Buffer]:
        row, size = self._next_row, next(sizes)
        self._next_row += form.rows
        if not form.rows or form.shape[1:] == self._shape[1:]:
            return [self._memory[row * self._row_bytes : row * self._row_bytes + size]]
        staging = dense.allocate(size)
        self._narrow.append((row, form.shape, staging))
        return [staging]

    def finish(self) -> Any:
        whole = self._view(self._memory, self._form.dtype, self._shape)
        for row, shape, staging in self._narrow:
            rows = whole[row : row + shape[0]]
            rows[...] = self._pad_value
            rows[tuple(map(slice, shape))] = self._view(staging, self._form.dtype, shape)
        return whole


class _Pickled:
    def __init__(self, form: Form, rows: int, pad_value: Any) -> None:
        self._form, self._pad_value, self._is_empty = form, pad_value, not rows
        self._parts: list[list[Buffer]] = []

    def reserve(self, form: Form, sizes: Iterator[int]) -> list[Buffer]:
        buffers = _scratch(form, sizes)
        if form.rows or (self._is_empty and form == self._form):
            self._parts.append(buffers)
        return buffers

    def finish(self) -> Any:
        parts = map(records.load, self._parts)
        if self._form.kind == "special":
            return special.join(list(parts), self._pad_value)
        rows = [row for part in parts for row in part]
        return tuple(rows) if self._form.dtype == "tuple" else rows


_COLUMNS: dict[str, type[_Column]] = {
    "tensor": _Dense,
    "array": _Dense,
    "list": _Pickled,
    "special": _Pickled,
}
