"""Ordinary tensors and arrays as flat bytes, and back."""

from math import prod
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gatherlib.groups import Buffer

Array: TypeAlias = np.ndarray[Any, Any]

_NUMPY_HAS = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128}
)


def is_dense(value: Tensor | Array) -> bool:
    """Whether dtype, shape and bytes say all there is to say about `value`."""
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    return value.dtype.kind in "biufcmM" and not isinstance(value, np.ma.MaskedArray)


def to_bytes(value: Tensor | Array) -> memoryview:
    """The elements in row-major order. It copies only if they are not laid out like that."""
    if not prod(value.shape):
        return memoryview(bytearray())
    if isinstance(value, Tensor):
        if value.dtype not in _NUMPY_HAS:
            value = value.detach().resolve_conj().resolve_neg().unsqueeze(-1)
            value = value.contiguous().view(torch.uint8)
        value = value.contiguous().numpy(force=True)
    return np.asarray(value).ravel().view(np.uint8).data


def allocate(size: int) -> memoryview:
    """Memory that is not cleared first. NumPy also asks for huge pages, which fault less."""
    return np.empty(size, np.uint8).data


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


def as_tensor(buffer: Buffer, dtype: str, shape: tuple[int, ...]) -> Tensor:
    if not len(buffer):
        return torch.empty(shape, dtype=torch_dtype(dtype), device="cpu")
    return torch.frombuffer(buffer, dtype=torch_dtype(dtype)).view(shape)


def as_array(buffer: Buffer, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(buffer, dtype).reshape(shape)
