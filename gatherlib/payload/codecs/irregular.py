"""Tensors and arrays that are more than a block of bytes: sparse, nested, quantized, text, masked.

Each is lowered to dense parts, which are pickled, and joined on arrival.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatherlib.errors import ArgumentError
from gatherlib.payload.codecs.dense import Array
from gatherlib.payload.padding import NO_PADDING, Padding
from gatherlib.payload.tree import Path


class Lowered(NamedTuple):
    family: str
    parts: Any
    layout: str = ""
    blocksize: tuple[int, ...] | None = None


def describe(value: Tensor | Array) -> tuple[str, tuple[int, ...]]:
    """What two values must share to be joined, and the shape."""
    if not isinstance(value, Tensor):
        # Strings of different widths join without loss.
        dtype = {"U": "str", "S": "bytes"}.get(value.dtype.kind) or value.dtype
        return f"{dtype} {type(value).__name__}", value.shape
    if value.is_nested:
        return f"{value.dtype} nested {value.dim()}-d {value.layout}", (value.size(0),)
    if value.is_quantized:
        if value.qscheme() != torch.per_tensor_affine:
            raise ArgumentError("it is quantized per channel. Call `.dequantize()` first.")
        scheme = f"scale {value.q_scale()}, zero point {value.q_zero_point()}"
        return f"{value.dtype} ({scheme})", tuple(value.shape)
    return f"{value.dtype} {value.layout}", tuple(value.shape)


def lower(value: Tensor | Array, rows: slice | None = None) -> Lowered:
    """The given rows of `value`, or all of it."""

    def cut(whole: Any) -> Any:
        return whole if rows is None else whole[rows]

    if not isinstance(value, Tensor):
        return Lowered("array", cut(value))
    value, layout = value.detach(), str(value.layout).removeprefix("torch.")
    if value.is_nested:
        return Lowered("nested", cut(value.unbind()), layout)
    if value.is_quantized:
        return Lowered("quantized", cut(value).clone())
    if value.is_mkldnn:
        return Lowered("mkldnn", cut(value.to_dense()))
    blocksize = None
    if value.layout in (torch.sparse_bsr, torch.sparse_bsc):
        start = value.dim() - value.dense_dim() - 1
        blocksize = tuple(value.values().shape[start : start + 2])
    coo = value.to_sparse_coo()
    if rows is not None:
        coo = coo.narrow_copy(0, rows.start, rows.stop - rows.start)
    coo = coo.coalesce()
    return Lowered("sparse", (coo.indices(), coo.values(), tuple(coo.shape)), layout, blocksize)


def join(values: list[Lowered], padding: Padding = NO_PADDING, path: Path = ()) -> Tensor | Array:
    """Join values of one description along dimension 0."""
    family, _, layout, blocksize = values[0]
    parts = [value.parts for value in values]
    if family == "array":
        return _join_arrays([np.atleast_1d(part) for part in parts], padding, path)
    if family == "nested":
        rows = [row for part in parts for row in part]
        return torch.nested.nested_tensor(rows, layout=getattr(torch, layout))
    if family == "sparse":
        parts = [torch.sparse_coo_tensor(*part, check_invariants=True) for part in parts]
    whole = torch.cat(parts) if len(parts) > 1 else parts[0]
    if family == "sparse":
        return whole.coalesce().to_sparse(layout=getattr(torch, layout), blocksize=blocksize)
    return whole.to_mkldnn() if family == "mkldnn" else whole


def _join_arrays(arrays: list[Array], padding: Padding, path: Path) -> Array:
    pad_value = padding.value_for(path)
    numpy: Any = np.ma if isinstance(arrays[0], np.ma.MaskedArray) else np
    widest = tuple(map(max, zip(*(array.shape[1:] for array in arrays), strict=True)))

    def padded(array: Array) -> Any:
        if array.shape[1:] == widest:
            return array
        is_text = array.dtype.kind in "US"
        dtype = np.result_type(array, np.asarray(pad_value)) if is_text else array.dtype
        canvas = numpy.array(np.full((len(array), *widest), pad_value, dtype))
        canvas[padding.place_for(path, array.shape)] = array
        return canvas

    joined: Array = numpy.concatenate([padded(array) for array in arrays])
    return joined
