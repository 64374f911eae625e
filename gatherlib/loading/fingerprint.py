"""Checksums of indices and samples that are equal in every process. They show if ranks differ."""

import dataclasses
from array import array
from collections.abc import Mapping, Set
from numbers import Number
from pathlib import PurePath
from typing import Any
from zlib import crc32

import numpy as np
from torch import Tensor

from gatherlib.payload import dense, special

_MAX_DEPTH = 8


def of_indices(indices: Any) -> int:
    try:
        return crc32(array("q", indices))
    except (TypeError, OverflowError):  # A data set may have keys of any type.
        return of_value(indices)


def of_value(value: Any, seed: int = 0, depth: int = 0) -> int:
    """Neither `hash` nor `pickle` would do: both differ between processes for equal values."""
    if isinstance(value, (Tensor, np.ndarray)):
        if dense.is_dense(value):
            return crc32(dense.to_bytes(value), seed)
        value = special.lower(value).parts if isinstance(value, Tensor) else value.tolist()
        if isinstance(value, Tensor) and value.is_quantized:
            value = value.int_repr()
        return of_value(value, seed, depth)
    if isinstance(value, str):
        return crc32(value.encode(errors="surrogatepass") + b"\0", seed)
    if isinstance(value, (bytes, bytearray)):
        return crc32(value, seed)
    if value is None or isinstance(value, (Number, np.generic, PurePath, slice, range)):
        return crc32(f"{value},".encode(), seed)
    if depth == _MAX_DEPTH:
        return seed
    if isinstance(value, (list, tuple)):
        if value and type(value[0]) is int and set(map(type, value)) == {int}:
            return crc32(repr(value).encode(), seed)  # Token ids: one call, not one for each.
        for item in value:
            seed = of_value(item, seed, depth + 1)
        return seed
    if isinstance(value, (Mapping, Set)):
        items = value.items() if isinstance(value, Mapping) else value
        return of_value(sum(of_value(item, 0, depth + 1) for item in items), seed)
    return of_value(_contents(value), seed, depth + 1)


def _contents(value: Any) -> Any:
    """What tells one object from another of its class."""
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if hasattr(value, "__array_interface__"):  # An image
        return np.asarray(value)
    if isinstance(value, type) or callable(value):
        return None
    try:
        return value.__reduce_ex__(2)[1:3]  # Its arguments and its state, as `copy` sees them
    except TypeError:  # An open file or a lock, which says nothing about the sample
        return None
