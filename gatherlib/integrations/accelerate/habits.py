"""Where Accelerate reads data differently from gatherlib, and its users rely on that."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gatherlib
from gatherlib.attribution.loops import Loop
from gatherlib.payload import containers
from gatherlib.payload.containers import Container, Fields
from gatherlib.payload.tree import flatten, map_fields, unflatten


def with_lists_as_fields(data: Any) -> Any:
    """If `data` holds only tensors, its lists are structure, whatever their lengths."""

    def describe(container: Any) -> Container:
        if type(container) is list:
            return Container("list", lambda items: Fields(items.values()))
        return containers.of_class(container)

    if type(data) is Tensor:
        return data
    tree = flatten(data, _holds_no_fields, describe)
    has_list = any(x.name == "list" for x in tree.values() if type(x) is Container)
    return unflatten(tree) if has_list and _holds_only_tensors(tree) else data


def as_objects(data: Any) -> Any:
    """What `use_gather_object=True` means: the items are the samples."""
    is_sequence = isinstance(data, (list, tuple)) or (
        isinstance(data, (Tensor, np.ndarray)) and data.ndim
    )
    return gatherlib.Rows(data) if is_sequence else data


def with_rows_for_scalars(data: Any) -> Any:
    """Accelerate gathers a 0-d tensor as one row, so `squeeze()` on a batch of one does no harm."""
    if type(data) is Tensor:
        return data if data.dim() else data.unsqueeze(0)
    tree = flatten(data, _holds_rows)
    scalars = [path for path, node in tree.items() if isinstance(node, Tensor) and not node.dim()]
    return map_fields(_as_row, data, _holds_rows) if scalars else data


class ShortBatches:
    """Mends tensors that were written for a full batch, from their shapes at the pass's first step.

    `loss.repeat(batch_size)` is cut to the batch's samples, and a batch of one gets back the
    dimension that `squeeze()` took. Tensors are told apart by their turn within the step.
    """

    def __init__(self, loop: Loop, batch_size: int | None) -> None:
        self.loop, self._batch_size = loop, batch_size
        self._step = self._turn = 0
        self._first: dict[int, tuple[torch.Size, Tensor | None]] = {}
        """Each one's shape on a full batch, and its values if it had one for each sample."""

    def mend(self, data: Any) -> Any:
        loop, full = self.loop, self._batch_size
        size = loop.step.size if loop.step else None
        if not (size and full) or (size >= full and self._step not in (0, loop.steps)):
            return data
        if self._step != loop.steps:
            self._step, self._turn = loop.steps, 0
        is_tensors = _holds_only_tensors(flatten(data, _holds_no_fields))
        return map_fields(partial(self._mend_one, size, full), data) if is_tensors else data

    def _mend_one(self, size: int, full: int, tensor: Tensor) -> Tensor:
        self._turn += 1
        values = tensor if tensor.shape == (full,) else None
        if size >= full:  # Values are read only on a short batch, since that waits for a GPU.
            self._first[self._turn] = (
                tensor.shape,
                None if values is None else values.detach().clone(),
            )
            return tensor
        shape, first_values = self._first.get(self._turn, (None, values))
        if size == 1 and shape == (full, *tensor.shape):
            return tensor.unsqueeze(0)
        return tensor[:size] if _is_constant(values) and _is_constant(first_values) else tensor


def _as_row(field: Any) -> Any:
    return field.unsqueeze(0) if isinstance(field, Tensor) and not field.dim() else field


def _holds_rows(container: Any, _: object) -> bool:
    return isinstance(container, list) and type(container) is not Fields


def _is_constant(tensor: Tensor | None) -> bool:
    return tensor is not None and bool((tensor == tensor[0]).all() or tensor.isnan().all())


def _holds_no_fields(container: Any, _: object) -> bool:
    is_list = isinstance(container, list)
    return is_list and (isinstance(container, gatherlib.Rows) or not container)


def _holds_only_tensors(tree: Any) -> bool:
    return all(isinstance(node, (Tensor, Container)) for node in tree.values())
