"""Lays out the result before the data arrives, so that blocks land where they belong."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from gatherlib.errors import GatherError
from gatherlib.groups import Block
from gatherlib.payload import dense, plain, records, special
from gatherlib.payload.forms import Form, Layout, classes_in, pad_for
from gatherlib.payload.packing import Part
from gatherlib.payload.tree import Container, Path, Tree, container_named, show, unflatten

_DENSE = ("tensor", "array")
_SPREAD_BYTES = 4 << 20


class Column(NamedTuple):
    """One field of the result. Its form has the result's shape."""

    path: Path
    form: Form
    row_bytes: int
    """0 for a field of objects."""


class Slot(NamedTuple):
    """One field of one layout."""

    column: int
    form: Form
    is_direct: bool
    """Whether its bytes can land in the result as they are."""


class Blueprint(NamedTuple):
    """All that follows from the parts' layouts. A loop uses the same one at most steps."""

    forms: dict[Path, Form]
    columns: list[Column]
    slots: list[list[Slot]]
    """For each layout."""
    dense_bytes: int
    classes: frozenset[str]


def blueprint(layouts: Sequence[Layout], uses: Sequence[int], forms: dict[Path, Form]) -> Blueprint:
    """The plan for `uses[i]` parts of each `layouts[i]`, which agree on `forms`."""
    numbers = {path: n for n, path in enumerate(path for path in forms if forms[path].buffers)}
    rows = [0] * len(numbers)
    slots: list[list[Slot]] = []
    for layout, parts in zip(layouts, uses, strict=True):
        slots.append([])
        for path, form in layout:
            if form.buffers:
                whole = forms[path]
                rows[numbers[path]] += form.rows * parts
                is_alike = form.shape[1:] == whole.shape[1:] and form.on_device == whole.on_device
                is_direct = is_alike and form.kind == whole.kind and form.kind in _DENSE
                slots[-1].append(Slot(numbers[path], form, is_direct))
    columns = [_column(path, forms[path], rows[number]) for path, number in numbers.items()]
    size = sum(column.form.rows * column.row_bytes for column in columns)
    return Blueprint(forms, columns, slots, size, frozenset(chain(*map(classes_in, layouts))))


def _column(path: Path, form: Form, rows: int) -> Column:
    row_bytes = 0
    if form.kind in _DENSE:
        dtype = dense.torch_dtype(form.dtype) if form.kind == "tensor" else np.dtype(form.dtype)
        row_bytes = prod(form.shape[1:]) * dtype.itemsize
    return Column(path, Form(form.kind, form.dtype, (rows, *form.shape[1:]), *form[3:]), row_bytes)


class _Staged(NamedTuple):
    """A part's field that is not yet in its place in the result."""

    form: Form
    rank: int
    offset: int
    blocks: list[Any]


class Merge:
    """Fill each block in `targets[rank]` with that rank's bytes, then call `result`.

    `parts` gives the rank and the layout's number for each part, in the order of the result.
    """

    def __init__(
        self,
        plan: Blueprint,
        parts: Iterable[tuple[int, int]],
        sizes: Sequence[Sequence[int]],
        device: torch.device | None,
    ) -> None:
        self._plan = plan
        self._memory = memory = [
            _allocate(form.shape[0] * row_bytes, device if form.on_device else None)
            for _, form, row_bytes in plan.columns
        ]
        self._staged: dict[int, list[_Staged]] = {}
        self.targets: list[list[Block]] = [[] for _ in sizes]
        remaining, offsets = list(map(iter, sizes)), [0] * len(memory)
        for rank, layout in parts:
            targets, own_sizes = self.targets[rank], remaining[rank]
            for column, form, is_direct in plan.slots[layout]:
                start = offsets[column]
                if is_direct:
                    offsets[column] = stop = start + next(own_sizes)
                    targets.append(memory[column][start:stop])
                else:
                    whole, row_bytes = plan.columns[column][1:]
                    offsets[column] += form.rows * row_bytes
                    if row_bytes and form.rows and form.on_device == whole.on_device:
                        # It is narrower than its rows of the result, so it can wait in them.
                        blocks = [memory[column][start : start + next(own_sizes)]]
                    else:
                        blocks = _scratch(form, own_sizes, device)
                    self._staged.setdefault(column, []).append(_Staged(form, rank, start, blocks))
                    targets += blocks

    def result(self, template: Tree, pad_value: Any) -> Any:
        forms = self._plan.forms
        # Each rank gets its keys in its own order.
        tree: Tree = dict.fromkeys(template if template.keys() == forms.keys() else forms)
        for number, column in enumerate(self._plan.columns):
            staged = self._staged.pop(number, ())
            if column.form.kind in _DENSE:
                value = _dense(column, self._memory[number], staged, pad_value)
            else:
                value = _objects(column, staged, pad_value)
            device = template.get(column.path)
            if type(device) is torch.device and isinstance(value, torch.Tensor):
                value = value if value.device == device else value.to(device)
            tree[column.path] = value
        for path, form in forms.items():
            if form.kind == "container":
                ours = template.get(path)
                is_same = isinstance(ours, Container) and ours.name == form.dtype
                tree[path] = ours if is_same else container_named(form.dtype)
        return unflatten(tree)


def merge_here(parts: Sequence[Part], layout: Layout, pad_value: Any, template: Tree) -> Any:
    """Join parts that are at hand, in the forms of `layout`."""
    uses = Counter(part.layout for part in parts)
    numbers = {layout: number for number, layout in enumerate(uses)}
    buffers: list[Any] = [buffer for part in parts for buffer in part.buffers]
    plan = blueprint(list(uses), list(uses.values()), dict(layout))
    order = [(0, numbers[part.layout]) for part in parts]
    merge = Merge(plan, order, [list(map(len, buffers))], None)
    for target, buffer in zip(merge.targets[0], buffers, strict=True):
        target[:] = buffer
    return merge.result(template, pad_value)


def _allocate(size: int, device: torch.device | None) -> Block:
    if device is None:
        return dense.allocate(size)
    return torch.empty(size, dtype=torch.uint8, device=device)


def _scratch(form: Form, sizes: Iterator[int], device: torch.device | None) -> list[Any]:
    place = device if form.on_device else None
    return [_allocate(size, place) for size in islice(sizes, form.buffers)]


def _dense(column: Column, memory: Block, staged: Sequence[_Staged], pad_value: Any) -> Any:
    path, (kind, dtype, shape, *_), row_bytes = column
    view: Any = dense.as_tensor if kind == "tensor" else dense.as_array
    result = whole = view(memory, dtype, shape)
    if staged and dtype in dense.NUMPY_NAMES and not column.form.on_device:
        view, dtype = dense.as_array, dense.NUMPY_NAMES[dtype]  # NumPy slices ten times as fast.
        whole = view(memory, dtype, shape)
    for form, _, offset, blocks in staged:
        if form.rows and row_bytes:
            start, source = offset // row_bytes, view(blocks[0], dtype, form.shape or (1,))
            pad = pad_for(path, pad_value) if form.shape[1:] != shape[1:] else None
            _spread(source, whole[start : start + form.rows], pad, _SPREAD_BYTES // row_bytes + 1)
    return result


def _spread(source: Any, rows: Any, pad_value: Any, rows_at_once: int) -> None:
    """Copy narrow rows into wide ones that they may overlap: from the back, a few at a time."""
    for start in reversed(range(0, len(rows), rows_at_once)):
        narrow, wide = source, rows
        if len(rows) > rows_at_once:
            narrow, wide = source[start : start + rows_at_once], rows[start : start + rows_at_once]
        narrow = narrow.clone() if isinstance(narrow, torch.Tensor) else narrow.copy()
        if pad_value is not None:
            wide[...] = pad_value
        wide[tuple(map(slice, narrow.shape))] = narrow


def _objects(column: Column, staged: Sequence[_Staged], pad_value: Any) -> Any:
    path, whole, _ = column
    # A part without rows may be of any kind, and adds nothing. One of them shapes an empty result.
    filled = [x for x in staged if x.form.rows] or [x for x in staged if x.form[:2] == whole[:2]][
        :1
    ]
    load, parts, source = (plain if whole.kind == "plain" else records).load, [], ""
    try:
        for part in filled:
            source = f" of rank {part.rank}"
            parts.append(load(part.blocks))
        source = ""
        if whole.kind == "special":
            return special.join(parts, pad_for(path, pad_value))
    except Exception as error:  # Unpickling runs the user's code, which may raise anything.
        raise GatherError(
            f"{show(path)}{source} arrived, but cannot be rebuilt: {error!r}. Gather plain "
            "tensors and values, or objects whose classes every rank can import."
        ) from error
    rows = chain.from_iterable(parts)
    return tuple(rows) if whole.dtype == "tuple" else list(rows)
