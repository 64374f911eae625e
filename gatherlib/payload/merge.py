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
from gatherlib.payload import containers
from gatherlib.payload.codecs import dense, irregular, json_rows, pickled
from gatherlib.payload.containers import Container
from gatherlib.payload.packing import PackedBatch
from gatherlib.payload.padding import Padding
from gatherlib.payload.spec import FieldSpec, Layout, classes_in
from gatherlib.payload.tree import Path, Tree, show

_DENSE = ("tensor", "array")
_SPREAD_BYTES = 4 << 20


class Column(NamedTuple):
    """One field of the result. Its spec has the result's shape."""

    path: Path
    spec: FieldSpec
    row_bytes: int
    """0 for a field of objects."""


class Slot(NamedTuple):
    """One field of one layout."""

    column: int
    spec: FieldSpec
    is_direct: bool
    """Whether its bytes can land in the result as they are."""


class MergePlan(NamedTuple):
    """All that follows from the batches' layouts. A loop uses the same one at most steps."""

    specs: dict[Path, FieldSpec]
    columns: list[Column]
    slots: list[list[Slot]]
    """For each layout."""
    host_bytes: int
    device_bytes: int
    classes: frozenset[str]


def plan_merge(
    layouts: Sequence[Layout], uses: Sequence[int], specs: dict[Path, FieldSpec]
) -> MergePlan:
    """The plan for `uses[i]` batches of each `layouts[i]`, which agree on `specs`."""
    numbers = {path: n for n, path in enumerate(path for path in specs if specs[path].buffers)}
    rows = [0] * len(numbers)
    slots: list[list[Slot]] = []
    for layout, batches in zip(layouts, uses, strict=True):
        slots.append([])
        for path, spec in layout:
            if spec.buffers:
                whole = specs[path]
                rows[numbers[path]] += spec.rows * batches
                is_alike = spec.shape[1:] == whole.shape[1:] and spec.on_device == whole.on_device
                is_direct = is_alike and spec.encoding == whole.encoding and spec.encoding in _DENSE
                slots[-1].append(Slot(numbers[path], spec, is_direct))
    columns = [_column(path, specs[path], rows[number]) for path, number in numbers.items()]
    sizes = [0, 0]
    for column in columns:
        sizes[column.spec.on_device] += column.spec.rows * column.row_bytes
    classes = frozenset(chain(*map(classes_in, layouts)))
    return MergePlan(specs, columns, slots, sizes[0], sizes[1], classes)


def _column(path: Path, spec: FieldSpec, rows: int) -> Column:
    row_bytes = 0
    if spec.encoding in _DENSE:
        dtype = dense.torch_dtype(spec.dtype) if spec.encoding == "tensor" else np.dtype(spec.dtype)
        row_bytes = prod(spec.shape[1:]) * dtype.itemsize
    return Column(
        path, FieldSpec(spec.encoding, spec.dtype, (rows, *spec.shape[1:]), *spec[3:]), row_bytes
    )


class _Staged(NamedTuple):
    """A batch's field that is not yet in its place in the result."""

    spec: FieldSpec
    rank: int
    offset: int
    blocks: list[Any]


class Merge:
    """Fill each block in `targets[rank]` with that rank's bytes, then call `fields`.

    `batches` gives the rank and the layout's number for each batch, in the order of the result.
    """

    def __init__(
        self,
        plan: MergePlan,
        batches: Iterable[tuple[int, int]],
        sizes: Sequence[Sequence[int]],
        device: torch.device | None,
    ) -> None:
        self._plan = plan
        self._memory = memory = [
            _allocate(spec.shape[0] * row_bytes, device if spec.on_device else None)
            for _, spec, row_bytes in plan.columns
        ]
        self._staged: dict[int, list[_Staged]] = {}
        self.targets: list[list[Block]] = [[] for _ in sizes]
        remaining, offsets = list(map(iter, sizes)), [0] * len(memory)
        for rank, layout in batches:
            targets, own_sizes = self.targets[rank], remaining[rank]
            for column, spec, is_direct in plan.slots[layout]:
                start = offsets[column]
                if is_direct:
                    offsets[column] = stop = start + next(own_sizes)
                    targets.append(memory[column][start:stop])
                else:
                    whole, row_bytes = plan.columns[column][1:]
                    offsets[column] += spec.rows * row_bytes
                    if row_bytes and spec.rows and spec.on_device == whole.on_device:
                        # It is narrower than its rows of the result, so it can wait in them.
                        blocks = [memory[column][start : start + next(own_sizes)]]
                    else:
                        blocks = _scratch(spec, own_sizes, device)
                    self._staged.setdefault(column, []).append(_Staged(spec, rank, start, blocks))
                    targets += blocks

    def fields(self, template: Tree, padding: Padding, rows: Any = None) -> Tree:
        """Return the joined data. `rows` is an array of the rows to take, if not all in order.

        Raises GatherError if an object in it cannot be rebuilt.
        """
        specs = self._plan.specs
        # Each rank gets its keys in its own order.
        tree: Tree = dict.fromkeys(template if template.keys() == specs.keys() else specs)
        self.targets, memories = [], self._memory[::-1]
        self._memory = []  # So that a field's first order is let go when it has its new one
        for number, column in enumerate(self._plan.columns):
            staged, memory = self._staged.pop(number, ()), memories.pop()
            if column.spec.encoding in _DENSE:
                value = _dense(column, memory, staged, padding)
            else:
                value = _objects(column, staged, padding)
            if rows is not None:
                value = take(value, rows)
            device = template.get(column.path)
            if type(device) is torch.device and isinstance(value, torch.Tensor):
                value = value if value.device == device else value.to(device)
            tree[column.path] = value
        for path, spec in specs.items():
            if spec.encoding == "container":
                ours = template.get(path)
                is_same = isinstance(ours, Container) and ours.name == spec.dtype
                tree[path] = ours if is_same else containers.imported(spec.dtype)
        return tree


def merge_here(
    batches: Sequence[PackedBatch], layout: Layout, padding: Padding, template: Tree, rows: Any
) -> Tree:
    """Join batches that are at hand, in the specs of `layout`."""
    uses = Counter(batch.layout for batch in batches)
    numbers = {layout: number for number, layout in enumerate(uses)}
    buffers: list[Any] = [buffer for batch in batches for buffer in batch.buffers]
    plan = plan_merge(list(uses), list(uses.values()), dict(layout))
    order = [(0, numbers[batch.layout]) for batch in batches]
    merge = Merge(plan, order, [list(map(len, buffers))], None)
    for target, buffer in zip(merge.targets[0], buffers, strict=True):
        target[:] = buffer
    return merge.fields(template, padding, rows)


def take(field: Any, rows: Any) -> Any:
    """Return the rows of a joined field that the array `rows` lists."""
    if isinstance(field, (list, tuple)):
        return type(field)(map(field.__getitem__, rows.tolist()))
    if not isinstance(field, torch.Tensor):
        return field[rows]
    if dense.is_dense(field):
        return field.index_select(0, torch.from_numpy(rows).to(field.device))
    return irregular.join([irregular.lower(field, slice(row, row + 1)) for row in rows.tolist()])


def _allocate(size: int, device: torch.device | None) -> Block:
    if device is None:
        return dense.allocate(size)
    return torch.empty(size, dtype=torch.uint8, device=device)


def _scratch(spec: FieldSpec, sizes: Iterator[int], device: torch.device | None) -> list[Any]:
    place = device if spec.on_device else None
    return [_allocate(size, place) for size in islice(sizes, spec.buffers)]


def _dense(column: Column, memory: Block, staged: Sequence[_Staged], padding: Padding) -> Any:
    path, (encoding, dtype, shape, *_), row_bytes = column
    view: Any = dense.as_tensor if encoding == "tensor" else dense.as_array
    result = whole = view(memory, dtype, shape)
    if staged and dtype in dense.NUMPY_NAMES and not column.spec.on_device:
        view, dtype = dense.as_array, dense.NUMPY_NAMES[dtype]  # NumPy slices ten times as fast.
        whole = view(memory, dtype, shape)
    for spec, _, offset, blocks in staged:
        if spec.rows and row_bytes:
            start, source = offset // row_bytes, view(blocks[0], dtype, spec.shape or (1,))
            pad = padding.value_for(path) if spec.shape[1:] != shape[1:] else None
            place, at_once = padding.place_for(path, source.shape), _SPREAD_BYTES // row_bytes + 1
            _spread(source, whole[start : start + spec.rows], pad, place, at_once)
    return result


def _spread(source: Any, rows: Any, pad_value: Any, place: Any, rows_at_once: int) -> None:
    """Copy narrow rows into wide ones that they may overlap: from the back, a few at a time."""
    for start in reversed(range(0, len(rows), rows_at_once)):
        narrow, wide = source, rows
        if len(rows) > rows_at_once:
            narrow, wide = source[start : start + rows_at_once], rows[start : start + rows_at_once]
        narrow = narrow.clone() if isinstance(narrow, torch.Tensor) else narrow.copy()
        if pad_value is not None:
            wide[...] = pad_value
        wide[place] = narrow


def _objects(column: Column, staged: Sequence[_Staged], padding: Padding) -> Any:
    path, whole, _ = column
    # A batch without rows may be of any kind, and adds nothing. One of them shapes an empty result.
    filled = [x for x in staged if x.spec.rows]
    filled = filled or [x for x in staged if x.spec[:2] == whole[:2]][:1]
    load, batches, source = (json_rows if whole.encoding == "plain" else pickled).load, [], ""
    try:
        for batch in filled:
            source = f" of rank {batch.rank}"
            batches.append(load(batch.blocks))
        source = ""
        if whole.encoding == "special":
            return irregular.join(batches, padding, path)
    except Exception as error:  # Unpickling runs the user's code, which may raise anything.
        raise GatherError(
            f"{show(path)}{source} arrived, but cannot be rebuilt: {error!r}. Gather plain "
            "tensors and values, or objects whose classes every rank can import."
        ) from error
    rows = chain.from_iterable(batches)
    return tuple(rows) if whole.dtype == "tuple" else list(rows)
