"""NumPy's random states, as values that can be compared, sent and stored."""

import ctypes
from typing import Any

import numpy as np

_TWISTER_BYTES = 625 * 4  # Its key and its position

_latest: tuple[bytes, Any] = b"", None


def get_global() -> Any:
    """Return `np.random`'s state. NumPy takes 50 µs for it, so it is kept until it changes."""
    global _latest
    raw = _raw_state()
    # A spare Gaussian is kept elsewhere, and can be used up without a trace in those bytes.
    if not raw or raw != _latest[0] or _latest[1]["has_gauss"]:
        _latest = raw, without_arrays(np.random.get_state(legacy=False))
    return _latest[1]


def set_global(state: Any) -> None:
    global _latest
    np.random.set_state(with_arrays(state))
    _latest = _raw_state(), state


def without_arrays(state: Any) -> Any:
    """NumPy's states hold arrays, which `==` cannot compare."""
    if isinstance(state, dict):
        return {key: without_arrays(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: with_arrays(value) for key, value in state.items()}
    # A list, because NumPy reads a state item by item, which is slow for an array.
    return np.frombuffer(state[1], state[0]).tolist() if isinstance(state, tuple) else state


def _raw_state() -> bytes:
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_twister = type(bits) is np.random.MT19937
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if is_twister else b""
