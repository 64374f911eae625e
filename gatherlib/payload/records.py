"""Python objects as buffers. Large tensors and arrays inside them stay out of the pickle."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gatherlib.groups import Buffer
from gatherlib.payload import dense, special

_OWN_BUFFER_BYTES = 16 << 10


def dump(value: Any, *, to_cpu: bool = False) -> list[Buffer]:
    """The pickle, then the memory of each large tensor. The latter is not copied."""
    stream = io.BytesIO()
    large: list[Buffer] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) < _OWN_BUFFER_BYTES:
            return True
        large.append(raw)
        return False

    pickler = _Pickler(stream, protocol=5, buffer_callback=stays_inside)
    pickler.to_cpu = to_cpu
    pickler.dump(value)
    return [bytearray(stream.getvalue()), *large]


def load(buffers: Sequence[Buffer]) -> Any:
    return pickle.loads(buffers[0], buffers=buffers[1:])


class _Pickler(pickle.Pickler):
    """Sends a tensor's own elements. torch would send its whole storage, and its GPU's index."""

    to_cpu: bool

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_quantized:
            return NotImplemented
        if not dense.is_dense(value):
            return special.join, ([special.lower(value)],)
        if type(value) not in (Tensor, Parameter):
            plain = value.as_subclass(Tensor)
            return _as_subclass, (plain, type(value), vars(value))
        device = "cpu" if self.to_cpu else value.device.type
        memory = pickle.PickleBuffer(dense.to_bytes(value))
        return _tensor, (memory, str(value.dtype), tuple(value.shape), device)


def _tensor(memory: Buffer, dtype: str, shape: tuple[int, ...], device: str) -> Tensor:
    # A device type without an index means this rank's own device.
    return dense.as_tensor(memory, dtype, shape).to(device)


def _as_subclass(plain: Tensor, cls: type[Tensor], attributes: dict[str, Any]) -> Tensor:
    tensor = plain.as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor
