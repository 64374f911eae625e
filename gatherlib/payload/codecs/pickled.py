"""Python objects as buffers. Large tensors and arrays inside them stay out of the pickle."""

import gc
import io
import pickle
from collections.abc import Sequence
from types import FunctionType
from typing import Any
from zlib import crc32

from torch import Tensor
from torch.nn import Parameter

from gatherlib.errors import GatherError
from gatherlib.groups import Buffer, devices
from gatherlib.payload.codecs import dense, irregular

_OWN_BUFFER_BYTES = 16 << 10
_MANY_OBJECTS_BYTES = 64 << 10
_ALWAYS_THERE = frozenset({"builtins", "collections", "gatherlib", "numpy", "torch"})


def dump(value: Any, *, to_cpu: bool = False) -> tuple[list[Buffer], set[str]]:
    """The pickle, then the memory of each large tensor, not copied. And the classes it needs."""
    stream = io.BytesIO()
    large: list[Buffer] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) < _OWN_BUFFER_BYTES:
            return True
        large.append(raw)
        return False

    pickler = _Pickler(stream, protocol=5, buffer_callback=stays_inside)
    pickler.to_cpu, pickler.classes, pickler.ran_user_code = to_cpu, set(), False
    pickler.dump(value)
    stream.write(crc32(stream.getbuffer()).to_bytes(4, "little"))
    pickled = stream.getbuffer()
    if pickler.ran_user_code:  # Fail here, where every rank can still be told.
        load([pickled, *large])
    return [pickled, *large], pickler.classes


def load(buffers: Sequence[Buffer]) -> Any:
    """The inverse of `dump`. Raises GatherError, and unpickles nothing, if it is damaged."""
    pickled = memoryview(buffers[0])
    if len(pickled) <= 4 or pickled[-4:] != crc32(pickled[:-4]).to_bytes(4, "little"):
        raise GatherError("its bytes are damaged")
    if len(pickled) < _MANY_OBJECTS_BYTES or not gc.isenabled():
        return pickle.loads(pickled, buffers=buffers[1:])
    gc.disable()  # Each few hundred new objects would start a search for garbage that is not there.
    try:
        return pickle.loads(pickled, buffers=buffers[1:])
    finally:
        gc.enable()


class _Pickler(pickle.Pickler):
    """Sends a tensor's own elements. torch would send its whole storage, and its GPU's index."""

    to_cpu: bool
    classes: set[str]
    ran_user_code: bool

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)):
            if value.__module__.partition(".")[0] not in _ALWAYS_THERE:
                self.classes.add(f"{value.__module__}:{value.__qualname__}")
            return NotImplemented
        if type(value).__module__.partition(".")[0] not in _ALWAYS_THERE:
            self.ran_user_code = True
        if isinstance(value, Tensor) and type(value) is not Tensor:
            value = dense.local_tensor(value)
        if not isinstance(value, Tensor) or value.is_quantized:
            return NotImplemented
        if not dense.is_dense(value):
            return irregular.join, ([irregular.lower(value)],)
        if type(value) not in (Tensor, Parameter):
            return _as_subclass, (value.as_subclass(Tensor), type(value), vars(value))
        device = "cpu" if self.to_cpu else value.device.type
        memory = pickle.PickleBuffer(dense.to_bytes(value))
        return _tensor, (memory, str(value.dtype), tuple(value.shape), device)


def _tensor(memory: Buffer, dtype: str, shape: tuple[int, ...], device: str) -> Tensor:
    tensor = dense.as_tensor(memory, dtype, shape)
    return tensor.to(devices.own()) if device != "cpu" and device == devices.kind() else tensor


def _as_subclass(base: Tensor, cls: type[Tensor], attributes: dict[str, Any]) -> Tensor:
    tensor = base.as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor
