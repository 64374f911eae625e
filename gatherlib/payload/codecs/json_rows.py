"""Rows as JSON, with the bytes of their tensors beside it. Loading this runs no code."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from gatherlib.errors import ArgumentError
from gatherlib.groups import Buffer
from gatherlib.payload.codecs import dense
from gatherlib.payload.containers import Container
from gatherlib.payload.tree import map_fields

_TAG = "$"
_AS_THEY_ARE = frozenset({str, int, float, bool, type(None)})


def dump(rows: list[Any]) -> list[Buffer]:
    """The JSON, then one buffer for each tensor, array or `bytes`."""
    buffers: list[Buffer] = []
    return [bytearray(json.dumps(_encode(buffers, rows)).encode()), *buffers]


def load(buffers: Sequence[Buffer]) -> Any:
    """The inverse of `dump`."""

    def decoded(node: dict[str, Any]) -> Any:
        match node.get(_TAG):
            case None:
                return node
            case "tuple":
                return tuple(node["items"])
            case "dict":
                return dict(node["items"])
        buffer = buffers[1 + node["buffer"]]
        match node[_TAG]:
            case "bytes":
                return bytes(buffer)
            case "tensor":
                return dense.as_tensor(buffer, node["dtype"], tuple(node["shape"]))
        array = dense.as_array(buffer, node["dtype"], tuple(node["shape"]))
        return array[()] if node[_TAG] == "number" else array

    return json.loads(bytes(buffers[0]), object_hook=decoded)


def _is_json(value: Any) -> bool:
    """Whether JSON gives a scalar, or a flat list or dict, back as it is."""
    if type(value) is dict:
        return _has_json_keys(value) and _AS_THEY_ARE.issuperset(map(type, value.values()))
    return _AS_THEY_ARE.issuperset(map(type, value if type(value) is list else [value]))


def _has_json_keys(items: dict[Any, Any]) -> bool:
    return _TAG not in items and {str}.issuperset(map(type, items))


def _encode(buffers: list[Buffer], data: Any) -> Any:
    def build(kind: type, items: dict[Any, Any]) -> Any:
        values = list(items.values())
        if kind is not dict:
            return values if kind is list else {_TAG: "tuple", "items": values}
        if _has_json_keys(items):
            return items
        return {_TAG: "dict", "items": list(zip(_encode(buffers, [*items]), values, strict=True))}

    return map_fields(
        partial(_encode_field, buffers),
        data,
        lambda value, _: type(value) not in (list, tuple, dict) or _is_json(value),
        lambda value: Container("", partial(build, type(value))),
    )


def _encode_field(buffers: list[Buffer], value: Any) -> Any:
    kind = type(value)
    if _is_json(value):
        return value
    if kind is np.str_:
        return str(value)
    if kind is bytes:
        buffers.append(memoryview(value))
        return {_TAG: "bytes", "buffer": len(buffers) - 1}
    numeric = np.asarray(value) if isinstance(value, np.generic) else value
    if type(numeric) not in (Tensor, np.ndarray) or not dense.is_dense(numeric):
        raise unstorable(f"a {kind.__name__}")
    buffers.append(dense.to_bytes(numeric))
    tag = "tensor" if kind is Tensor else "array" if kind is np.ndarray else "number"
    dtype = str(value.dtype) if kind is Tensor else value.dtype.str
    return {_TAG: tag, "buffer": len(buffers) - 1, "dtype": dtype, "shape": list(value.shape)}


def unstorable(what: str) -> ArgumentError:
    return ArgumentError(
        f"a folder cannot hold {what}. Convert it to dense tensors, numeric arrays, numbers, "
        "strings, bytes or None, in lists, tuples and dicts."
    )
