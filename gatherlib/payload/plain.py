"""Rows as JSON, with the bytes of their tensors beside it. Loading this runs no code."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gatherlib.errors import GatherError
from gatherlib.groups import Buffer
from gatherlib.payload import dense

_TAG = "$"
_AS_THEY_ARE = frozenset({str, int, float, bool, type(None)})


def dump(rows: list[Any]) -> list[Buffer]:
    """The JSON, then one buffer for each tensor, array or `bytes`."""
    buffers: list[Buffer] = []
    return [bytearray(json.dumps(_encoded(rows, buffers)).encode()), *buffers]


def load(buffers: Sequence[Buffer]) -> Any:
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


def _encoded(value: Any, buffers: list[Buffer]) -> Any:
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is list:
        is_flat = _AS_THEY_ARE.issuperset(map(type, value))
        return value if is_flat else [_encoded(item, buffers) for item in value]
    if kind is tuple:
        return {_TAG: "tuple", "items": _encoded(list(value), buffers)}
    if kind is dict:
        if _TAG not in value and all(type(key) is str for key in value):
            return {key: _encoded(item, buffers) for key, item in value.items()}
        return {_TAG: "dict", "items": _encoded(list(map(list, value.items())), buffers)}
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


def unstorable(what: str) -> GatherError:
    return GatherError(
        f"a folder cannot hold {what}. Convert it to dense tensors, numeric arrays, numbers, "
        "strings, bytes or None, in lists, tuples and dicts."
    )
