"""Checksums of indices and samples that are equal in every process. They show if ranks differ.

Folders and saved positions hold them, so their values must not change, except `of_samples`.
"""

import inspect
import marshal
from array import array
from collections.abc import Iterator, Mapping, Set, Sized
from contextlib import suppress
from itertools import chain
from numbers import Number
from operator import itemgetter
from pathlib import PurePath
from types import ModuleType
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from gatherlib.payload.codecs import dense, irregular
from gatherlib.payload.containers import SCALARS, children

_MAX_DEPTH = 48
_MOST_COLUMNS = _COLUMN_DEPTH = 8


def describe(dataset: Any) -> str:
    """What can be said of a map-style data set without loading from it."""
    size = f"of {len(dataset)} samples" if isinstance(dataset, Sized) else "with no length"
    chosen = _selection(dataset)
    return f"a data set {size}" + (f", subset {chosen:08x}" if chosen else "")


def _selection(dataset: Any) -> int:
    """Its indices into another data set: `random_split` gives each seed different ones."""
    if isinstance(dataset, Subset):
        return of_value([of_indices(dataset.indices), _selection(dataset.dataset)])
    if isinstance(dataset, ConcatDataset):
        parts = list(map(_selection, dataset.datasets))
        return of_value(parts) if any(parts) else 0
    table: Any = getattr(dataset, "__dict__", {}).get("_indices")  # A Hugging Face selection
    return of_value(table.column(0).to_numpy()) if hasattr(table, "column") else 0


def of_indices(indices: Any) -> int:
    """Return the checksum of one batch's indices."""
    try:
        return crc32(array("q", indices))
    except (TypeError, OverflowError):  # A data set may have keys of any type.
        return of_value(indices)


def of_samples(samples: Any, seed: int = 0, depth: int = 0) -> int:
    """Like `of_value` for a batch's samples, but field by field, which is many times as fast."""
    if type(samples) not in (list, tuple) or depth == _COLUMN_DEPTH:
        return of_value(samples, seed)
    kinds = set(map(type, samples))
    if kinds <= SCALARS:
        return crc32(marshal.dumps(samples, 2), seed)  # Later versions tell equal strings apart.
    if kinds == {Tensor}:
        with suppress(RuntimeError):  # Their shapes differ.
            return of_value(torch.stack(samples), seed)
    elif kinds in ({dict}, {list}, {tuple}):
        seed = crc32(array("q", map(len, samples)), seed)
        if (columns := _columns_of(samples)) is not None:
            for column in columns:
                seed = of_samples(column, seed, depth + 1)
            return seed
    return of_value(samples, seed)


def _columns_of(samples: Any) -> list[Any] | None:
    first, is_even = samples[0], len(set(map(len, samples))) == 1
    if type(first) is not dict:
        is_record = is_even and len(first) <= _MOST_COLUMNS
        return list(zip(*samples, strict=True)) if is_record else [list(chain(*samples))]
    try:
        return [list(map(itemgetter(key), samples)) for key in sorted(first)] if is_even else None
    except (KeyError, TypeError):  # Their keys differ, or have no order.
        return None


def of_value(value: Any, seed: int = 0, within: tuple[int, ...] = ()) -> int:
    """Neither `hash` nor `pickle` would do: both differ between processes for equal values."""
    if isinstance(value, (Tensor, np.ndarray)):
        if dense.is_dense(value):
            return crc32(dense.to_bytes(value), seed)
        value = irregular.lower(value).parts if isinstance(value, Tensor) else value.tolist()
        if isinstance(value, Tensor) and value.is_quantized:
            value = value.int_repr()
        return of_value(value, seed, within)
    if isinstance(value, str):
        return crc32(value.encode(errors="surrogatepass") + b"\0", seed)
    if isinstance(value, (bytes, bytearray)):
        return crc32(value, seed)
    if value is None or isinstance(value, (Number, np.generic, PurePath, slice, range)):
        return crc32(f"{value},".encode(), seed)
    if id(value) in within or len(within) == _MAX_DEPTH:
        return seed
    within = (*within, id(value))
    if isinstance(value, (list, tuple)):
        if value and type(value[0]) is int and set(map(type, value)) == {int}:
            return crc32(repr(value).encode(), seed)  # Token ids: one call, not one for each.
        for item in value:
            seed = of_value(item, seed, within)
        return seed
    if isinstance(value, (Mapping, Set)):
        items = value.items() if isinstance(value, Mapping) else value
        return of_value(sum(of_value(item, 0, within) for item in items), seed)
    return of_value(_contents(value), seed, within)


def _contents(value: Any) -> Any:
    """What tells one object from another of its class."""
    if (items := children(value)) is not None:
        return [item for _, item in items]
    if hasattr(value, "__array_interface__"):  # An image
        return np.asarray(value)
    if isinstance(value, (type, ModuleType)) or inspect.isroutine(value):
        return None
    try:
        # Its arguments, state and items, as `copy` sees them
        return [list(x) if isinstance(x, Iterator) else x for x in value.__reduce_ex__(2)[1:]]
    except TypeError:  # An open file or a lock, which says nothing about the sample
        return None
