"""Says which lists and tuples hold rows and which hold fields, and counts and selects rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gatherlib.errors import ArgumentError
from gatherlib.payload import containers
from gatherlib.payload.containers import Container, Fields
from gatherlib.payload.tree import Path, Tree, flatten, show, unflatten

_MOST_FIELDS = 256


class Rows(list[Any]):
    """Marks a list of tensors as one tensor per sample. It comes back as a plain list.

    >>> import torch, gatherlib
    >>> gatherlib.gather(Rows([torch.zeros(2), torch.ones(1)]))
    [tensor([0., 0.]), tensor([1.])]
    """


class Collated(NamedTuple):
    """What is known of a batch's own lists, which a gather of them can rely on."""

    field_lists: frozenset[Any] = frozenset()
    """The signatures of the lists that default_collate has made."""
    texts: tuple[Any, ...] = ()
    """The batch's tuples of strings."""
    is_default: bool = False
    is_typical: bool = False
    """Whether the batch has its loader's usual size, so that no other can settle a doubt."""


def split(data: Any, samples: int | None, collated: Collated = Collated()) -> Tree:  # noqa: B008
    """Split the data of a gather into the fields that are joined one by one.

    `samples` is the batch's size, where known. Raises ArgumentError for a list that may be rows or
    fields, and for a container that cannot be built again.
    """
    return flatten(data, partial(_holds_rows, samples, collated), containers.of_stateless)


def split_batch(batch: Any, samples: int | None) -> Tree:
    """Like `split`, for a loaded batch. A list holds fields if its tensors have the rows."""

    def holds_rows(container: Any, path: Path) -> bool:
        if not isinstance(container, list):
            return _is_text(container, samples)
        tensors = [x for x in container if isinstance(x, Tensor)]
        if not path:
            return not tensors
        return not tensors or any(not x.dim() or samples not in (None, len(x)) for x in tensors)

    return flatten(batch, holds_rows, containers.of_copy)


def field_lists_in(batch: Any) -> frozenset[Any]:
    """Return the signature of each list in a batch that default_collate has made."""
    found = set()

    def note(container: Any, _: Path) -> bool:
        is_text = bool(container) and isinstance(container, Sequence) and _is_text(tuple(container))
        if type(container) is list and not is_text:
            found.add(_signature(container))
        return is_text

    flatten(batch, note)
    return frozenset(found)


def texts_in(batch: Any) -> tuple[Any, ...]:
    """Return the tuples of strings that are a batch's own items."""
    items = batch.values() if type(batch) is dict else batch if type(batch) in (list, tuple) else ()
    return tuple([item for item in items if type(item) is tuple and _is_text(item)])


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
    counts = (count for _, count in row_counts(split_batch(batch, None)) if count)
    rows = next(counts, None)
    return None if row_mismatch(split_batch(batch, rows), rows) else rows


def select_rows(batch: Any, rows: list[int], samples: int | None) -> Any:
    """Return a loaded batch with the given rows of each field that has one row per sample."""
    tree = split_batch(batch, samples)
    for path, count in list(row_counts(tree)):
        if count == samples:
            node = tree[path]
            is_list = isinstance(node, (list, tuple))
            tree[path] = type(node)(node[row] for row in rows) if is_list else node[rows]
    return unflatten(tree)


def _holds_rows(samples: int | None, collated: Collated, container: Any, path: Path) -> bool:
    if not isinstance(container, list) or type(container) is Fields:
        return samples is not None and _is_text(container, samples)
    if isinstance(container, Rows) or not container:
        return True
    is_text = [samples is not None and _is_text(item, samples) for item in container[:_MOST_FIELDS]]
    if all(is_text):
        # Pairs of strings are rows, unless they are the very tuples that the batch was made of.
        is_own = all(any(item is text for text in collated.texts) for item in container)
        if is_own and len(container) == samples and not collated.is_default:
            raise _in_doubt(path, "tuples of strings", samples)
        return not is_own
    is_short = len(container) <= _MOST_FIELDS
    is_collated = (
        is_short and collated.field_lists and _signature(container) in collated.field_lists
    )
    if is_collated and not row_mismatch(split_batch(tuple(container), samples), samples):
        return False
    if not all(isinstance(item, Tensor) or _is_text(item, samples or -1) for item in container):
        return True
    _check_list_of_fields([item for item in container if isinstance(item, Tensor)], path, samples)
    if collated.is_typical and len(container) == samples and len(set(_signature(container))) == 1:
        raise _in_doubt(path, "tensors", samples)
    return False


def _is_text(value: Any, samples: int | None = None) -> bool:
    """default_collate makes a tuple, not a list, of the strings in tuple samples."""
    is_column = type(value) is tuple and bool(value) and samples in (None, len(value))
    return is_column and all(isinstance(item, (str, bytes)) for item in value)


def _signature(fields: list[Any]) -> tuple[Any, ...]:
    return tuple([(x.dtype, x.dim()) if isinstance(x, Tensor) else type(x) for x in fields])


def _in_doubt(path: Path, items: str, samples: int) -> ArgumentError:
    return ArgumentError(
        f"{show(path)} is a list of {samples} {items} of length {samples}, in a batch of "
        f"{samples}, so it may hold fields or samples. For fields, pass a tuple. For samples, "
        "pass `gatherlib.Rows(items)`."
    )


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
