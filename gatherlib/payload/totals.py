"""Running sums of one field, which lose nothing to rounding, and never wait for a device."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatherlib.errors import ArgumentError
from gatherlib.groups import devices
from gatherlib.payload.codecs import dense

_TERMS_HELD = 256
_ELEMENTS_HELD = 1 << 17
_KINDS = ("number", "array", "tensor")
"""What a sum comes back as: the last of these that any of its terms was."""


class Exact(NamedTuple):
    """A sum on the host, in arrays of one shape."""

    kind: str
    whole: Any
    """The sum of the integers, as int64. A scalar has a Python int."""
    high: Any
    """The rounded sum of the floats, or None if there was none."""
    low: Any
    """What that rounding has lost."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(np.shape(self.whole))

    def value(self) -> Any:
        """Return an int or int64 if all terms were integers, and a float or float64 otherwise."""
        total = self.whole
        if self.high is not None:
            total = _two_sum(self.high, np.asarray(total, np.float64))
            total = total[0] + _finite(total[1] + self.low)
        if self.kind == "number":
            return total if self.high is None else float(total)
        array = _as_int64(total) if self.high is None else np.asarray(total)
        return torch.from_numpy(array) if self.kind == "tensor" else array[()]


def combined(sums: Iterable[Exact]) -> Exact:
    """Return the sum of sums of one shape. Raises ArgumentError if int64 cannot hold it."""
    first, *others = sums
    kind, whole, high, low = first
    for other in others:
        kind = max(kind, other.kind, key=_KINDS.index)
        _check_range(np.asarray(whole, np.float64) + other.whole if first.shape else 0)
        whole = whole + other.whole
        if high is None:
            high, low = other.high, other.low
        elif other.high is not None:
            high, lost = _two_sum(high, other.high)
            low = low + other.low + lost
    return Exact(kind, whole, high, low)


class Total:
    """Terms wait in a list, and are folded many at a time, which is fast and bounds the memory."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self._kind = shape, "number"
        self._room = max(min(_TERMS_HELD, _ELEMENTS_HELD // max(math.prod(shape), 1)), 1)
        self._integer = 0
        self._floats: list[float] = []
        self._waiting: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        self._folded: dict[tuple[torch.device, bool], tuple[Tensor, Tensor]] = {}
        """For floats, the sum and its rounding error. For integers, the sum, and it as a float."""

    def add(self, term: Any, kind: str) -> None:
        """`term` is an int, a float, or a tensor that nothing will change."""
        if kind != "number" and self._kind != "tensor":
            self._kind = kind
        if type(term) is int:
            self._integer += term
        elif type(term) is float:
            self._floats.append(term)
            if len(self._floats) >= _TERMS_HELD:
                self._floats = _in_two(self._floats)
        else:
            waiting = self._waiting.setdefault((term.device, term.dtype), [])
            waiting.append(term)
            if len(waiting) >= self._room:
                self._fold(waiting)

    def exact(self) -> Exact:
        """Return the sum so far. This does wait for the device."""
        for waiting in filter(None, self._waiting.values()):
            self._fold(waiting)
        zero = np.zeros(self.shape, np.int64) if self.shape else 0
        parts = [Exact(self._kind, zero + self._integer, None, None)]
        if self._floats:
            parts.append(Exact("number", zero, *map(np.float64, _in_two(self._floats))))
        for (_, is_float), pair in self._folded.items():
            first, second = (tensor.numpy(force=True) for tensor in pair)
            if not is_float:
                _check_range(second)
            whole = first if self.shape or is_float else int(first)
            parts.append(
                Exact("number", zero, first, second)
                if is_float
                else Exact("number", whole, None, None)
            )
        return combined(parts)

    def _fold(self, waiting: list[Tensor]) -> None:
        terms = torch.stack(waiting) if waiting[1:] else waiting[0][None]
        waiting.clear()
        if not devices.has_float64(terms.device):
            terms = terms.cpu()
        key = terms.device, terms.is_floating_point()
        before = self._folded.get(key)
        if not key[1]:
            total, bound = terms.sum(0, dtype=torch.int64), terms.sum(0, dtype=torch.float64)
            self._folded[key] = (before[0] + total, before[1] + bound) if before else (total, bound)
            return
        terms = terms.double()
        lost = before[1] if before else terms.new_zeros(self.shape)
        terms = torch.cat([before[0][None], terms]) if before else terms
        while len(terms) > 1:  # In pairs, so that a few large operations do it
            half = len(terms) // 2
            sums, errors = _two_sum(terms[:half], terms[half : 2 * half])
            lost = lost + errors.sum(0)
            terms = torch.cat([sums, terms[2 * half :]]) if len(terms) % 2 else sums
        self._folded[key] = terms[0], lost


def as_term(value: Any) -> tuple[Any, str]:
    """Return a copy of `value` for `Total.add`, and its kind, or raise ArgumentError."""
    if isinstance(value, Tensor) and not value.is_complex():
        plain = value if type(value) is Tensor else dense.local_tensor(value).as_subclass(Tensor)
        plain = plain.detach() if plain.requires_grad else plain
        return plain.clone() if plain.layout is torch.strided else plain.to_dense(), "tensor"
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        if value.dtype == np.uint64:
            _check_range(value)
        wide = np.array(value, np.float64 if value.dtype.kind == "f" else np.int64)
        return torch.from_numpy(wide), "array"
    if isinstance(value, (int, float)):
        return float(value) if isinstance(value, float) else int(value), "number"
    raise ArgumentError(f"must be a real number, tensor or array, not {value!r:.80}.")


def _two_sum(left: Any, right: Any) -> tuple[Any, Any]:
    """The rounded sum, and exactly what the rounding has lost (Knuth)."""
    with np.errstate(invalid="ignore"):
        total = left + right
        of_right = total - left
        return total, (left - (total - of_right)) + (right - of_right)


def _finite(lost: Any) -> Any:
    """An infinite sum has no rounding error to speak of, but the arithmetic gives NaN for it."""
    return np.where(np.isfinite(lost), lost, 0)


def _in_two(terms: list[float]) -> list[float]:
    plain = sum(terms)
    if not math.isfinite(plain):  # fsum raises on inf - inf.
        return [plain, 0.0]
    rounded = math.fsum(terms)
    return [rounded, math.fsum([*terms, -rounded])]


def _as_int64(total: Any) -> Any:
    _check_range(np.asarray(total, np.float64))
    return np.asarray(total, np.int64)


def _check_range(about: Any) -> None:
    if np.any(np.abs(about) >= 2.0**63):
        raise ArgumentError("A sum of integers is too large for int64. Add them as floats.")
