"""Ordinary tensors and arrays as flat bytes, and back."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gatherlib import settings
from gatherlib.errors import ArgumentError
from gatherlib.groups import Block, Buffer
from gatherlib.payload.containers import Container
from gatherlib.payload.tree import Tree

Array: TypeAlias = np.ndarray[Any, Any]

_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
_SHARED_TYPES = (*_INTEGERS, "float16", "float32", "float64")
_NUMPY_HAS = frozenset(getattr(torch, name) for name in _SHARED_TYPES)
NUMPY_NAMES = {f"torch.{name}": name for name in _SHARED_TYPES}


def is_dense(value: Tensor | Array) -> bool:
    """Whether dtype, shape and bytes say all there is to say about `value`."""
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    return value.dtype.kind in "biufcmM" and not isinstance(value, np.ma.MaskedArray)


def to_bytes(value: Tensor | Array) -> memoryview:
    """The elements in row-major order. It copies only if they are not laid out like that."""
    size = value.nbytes
    if not size:
        return memoryview(bytearray())
    if size > settings.max_bytes():  # A view such as `expand` stands for more than it holds.
        raise ArgumentError(too_large(size, settings.max_bytes()))
    if not isinstance(value, Tensor):
        return np.asarray(value).ravel().view(np.uint8).data
    if value.dtype not in _NUMPY_HAS:
        value = to_flat_tensor(value)
    return value.contiguous().numpy(force=True).data.cast("B")


def to_flat_tensor(tensor: Tensor) -> Tensor:
    """Like `to_bytes`, but it stays on its device."""
    plain = tensor.detach().as_subclass(Tensor).resolve_conj().resolve_neg()
    # A last dimension of size 1 can be viewed as bytes, whatever the strides were.
    return plain.contiguous().view(-1).unsqueeze(-1).view(torch.uint8).view(-1)


def copy_of(tree: Tree) -> Tree | None:
    """What one batch alone would come back as, if its fields are all dense tensors."""
    copy = dict(tree)
    for path, node in tree.items():
        if type(node) is Tensor and is_dense(node) and node.is_contiguous() and not node.is_meta:
            node = (node.detach() if node.requires_grad else node).clone()
            copy[path] = node if node.dim() else node.unsqueeze(0)
        elif type(node) is not Container:
            return None
    return copy


def local_tensor(tensor: Tensor) -> Tensor:
    """For a subclass: a tensor whose elements are all on this rank."""
    if hasattr(tensor, "placements"):
        raise ArgumentError(
            "it is a DTensor, whose rows may be of this rank's batch or of all ranks'. Pass "
            "`.full_tensor()` if its mesh is model-parallel, or `.to_local()` if it is split by "
            "batch."
        )
    # The result of a collective that is still under way, as tensor parallelism returns them
    waited: Tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    return waited


def too_large(size: int, limit: int) -> str:
    return (
        f"it takes {size:,} bytes, and the limit is {limit:,} (GATHERLIB_MAX_BYTES, by default the "
        "host's memory). Reduce each batch first, or use a `Collector` with `folder=`."
    )


def allocate(size: int) -> memoryview:
    """For large sizes, NumPy does not clear the memory, and asks for pages that fault less."""
    return memoryview(bytearray(size)) if size < 4096 else np.empty(size, np.uint8).data


@cache
def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


def as_tensor(buffer: Block, dtype: str, shape: tuple[int, ...]) -> Tensor:
    if not len(buffer):
        return torch.empty(shape, dtype=torch_dtype(dtype), device=getattr(buffer, "device", "cpu"))
    if isinstance(buffer, Tensor):
        return buffer.view(torch_dtype(dtype)).view(shape)
    flat = torch.frombuffer(buffer, dtype=torch_dtype(dtype))
    return flat if len(shape) == 1 else flat.view(shape)


def as_array(buffer: Buffer, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(buffer, dtype).reshape(shape)
