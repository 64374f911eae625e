"""Says which lists and tuples hold rows and which hold fields, and counts and selects rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from gatherlib.errors import ArgumentError
from gatherlib.payload.containers import Container, Fields
from gatherlib.payload.tree import Path, Tree, flatten, show, unflatten


class Rows(list[Any]):
    """Marks a list of tensors as one tensor per sample. It comes back as a plain list.

    >>> import torch, gatherlib
    >>> gatherlib.gather(Rows([torch.zeros(2), torch.ones(1)]))
    [tensor([0., 0.]), tensor([1.])]
    """


def split(data: Any, samples: int | None) -> Tree:
    """Split a batch's data into the fields that are joined one by one.

    `samples` is the batch's size, where known. Raises ArgumentError for a list of tensors that
    cannot be a list of fields.
    """
    return flatten(data, partial(_holds_rows, samples))


def row_counts(tree: Tree) -> Iterator[tuple[Path, int | None]]:
    """Yield each field's path and number of rows, which is None for a scalar."""
    for path, node in tree.items():
        if isinstance(node, Tensor):
            yield path, node.size(0) if node.dim() else None
        elif isinstance(node, np.ndarray):
            yield path, len(node) if node.ndim else None
        elif node is not None and type(node) is not Container:
            yield path, len(node) if isinstance(node, (list, tuple)) else None


def row_mismatch(tree: Tree, samples: int | None) -> str | None:
    """Describe the first field that has not one row per sample, if there is one."""
    for path, count in row_counts(tree):
        if count != samples:
            return f"{show(path)} " + ("is a scalar" if count is None else f"has {count} rows")
    return None


def common_rows(batch: Any) -> int | None:
    """Return the number of rows of a loaded batch, if all of its fields have the same."""
    try:
        counts = (count for _, count in row_counts(split(_fields_of(batch), None)) if count)
        rows = next(counts, None)
        # Once the size is known, a tuple of so many strings counts as rows.
        return None if row_mismatch(split(_fields_of(batch), rows), rows) else rows
    except ArgumentError:  # A list of tensors of different lengths
        return None


def select_rows(batch: Any, rows: list[int], samples: int | None) -> Any:
    """Return a loaded batch with the given rows of each field that has one row per sample."""
    fields = _fields_of(batch)
    tree = split(fields, samples)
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


def _holds_rows(samples: int | None, container: Any, path: Path) -> bool:
    if not isinstance(container, list) or type(container) is Fields:
        return _is_collated_text(container, samples)
    is_fields = not isinstance(container, Rows) and all(
        isinstance(item, Tensor) or _is_collated_text(item, samples) for item in container
    )
    tensors = [item for item in container if isinstance(item, Tensor)] if is_fields else []
    if tensors:
        _check_list_of_fields(tensors, path, samples)
    return not tensors


def _is_collated_text(value: Any, samples: int | None) -> bool:
    """default_collate makes a tuple, not a list, of the strings in tuple samples."""
    is_column = type(value) is tuple and len(value) == samples
    return is_column and all(isinstance(item, (str, bytes)) for item in value)


def _check_list_of_fields(tensors: list[Tensor], path: Path, samples: int | None) -> None:
    counts = [tensor.size(0) if tensor.dim() else None for tensor in tensors]
    expected = counts[0] if samples is None else samples
    if expected is None or any(count != expected for count in counts):
        found = ", ".join("a scalar" if n is None else f"{n} rows" for n in counts[:8])
        raise ArgumentError(
            f"{show(path)} is a list of tensors, which stands for a list of fields with one row "
            f"per sample{'' if samples is None else f' ({samples})'}, but it holds: {found}. "
            "For one tensor per sample, pass `gatherlib.Rows(items)`. "
            "For fields of other lengths, pass a tuple."
        )
