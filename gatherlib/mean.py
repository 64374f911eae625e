"""`Mean`: keep a total and a count, and divide once."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatherlib.accumulator import Accumulator
from gatherlib.attribution import unpadding
from gatherlib.errors import ArgumentError, GatherError
from gatherlib.exchange import engine
from gatherlib.loading.loader import PreparedLoader
from gatherlib.passes.step import Step

_TERMS_HELD = 256


class Mean(Accumulator):
    """A weighted mean over one pass of `loader`, in constant memory, summed in float64.

    >>> from torch.utils.data import DataLoader
    >>> from gatherlib import prepare
    >>> loader = prepare(DataLoader(range(5), batch_size=2))
    >>> mean = Mean(loader)
    >>> for batch in loader:
    ...     mean.add(batch.sum(), len(batch))
    >>> mean.compute()
    2.0
    """

    def __init__(self, loader: PreparedLoader[Any]) -> None:
        super().__init__(loader)
        self._total, self._count = _Sum(), _Sum()

    def add(self, total: Any, count: Any, *, step: Step | None = None) -> None:
        """Add the current batch's sum and its weight. It does not communicate.

        Both are scalars, or both have one value per sample. If batches are read ahead, `step`
        is the `loader.step` of their batch.
        """
        step = self._adds.admit(step)
        if step is None:
            return
        total, count = _as_number(total, "total"), _as_number(count, "count")
        shapes = [tuple(getattr(value, "shape", ())) for value in (total, count)]
        is_per_sample = len(shapes[0]) == 1 and step.size in (None, shapes[0][0])
        if shapes[0] != shapes[1] or (shapes[0] and not is_per_sample):
            raise ArgumentError(
                f"`total` and `count` must be two scalars, or have one value per sample each, but "
                f"their shapes are {shapes[0]} and {shapes[1]}. Sum them first."
            )
        rows = unpadding.real_rows({("total",): total, ("count",): count}, step)
        if not step.filler:
            self._total.add(total if rows is None else total[rows])
            self._count.add(count if rows is None else count[rows])
        self._note_added({"total": total, "count": count}, step)

    def compute(self, *, partial: bool = False, timeout: float | None = None) -> float:
        """Return the sum of all totals over the sum of all counts, on every rank.

        The arguments and errors are those of `Collector.gather`.
        """
        call = self._closing_call("compute", partial, timeout=timeout)
        own = self._checked(call, partial, lambda: (self._total.terms(), self._count.terms()))
        sums = engine.share_result(self._group, call, own)
        total = _add_up([term for totals, _ in sums for term in totals])
        count = _add_up([term for _, counts in sums for term in counts])
        if count == 0:
            raise GatherError("The counts add up to 0, so there is no mean. Is the data empty?")
        return total / count


class _Sum:
    """A sum that carries its rounding error, so that the way it is split does not show."""

    def __init__(self) -> None:
        self._terms: list[Any] = []

    def add(self, value: Any) -> None:
        if isinstance(value, Tensor):
            # It stays on its device: reading it now would make the host wait at every step.
            value = value.detach().sum(dtype=torch.float64)
        self._terms.append(value)
        if len(self._terms) >= _TERMS_HELD:
            self._terms = self.terms()

    def terms(self) -> list[float]:
        """The rounded sum, and what the rounding lost."""
        terms = list(map(float, self._terms))
        rounded = _add_up(terms)
        return [rounded, _add_up([*terms, -rounded])] if math.isfinite(rounded) else [rounded]


def _add_up(terms: list[float]) -> float:
    plain = sum(terms, 0.0)
    return math.fsum(terms) if math.isfinite(plain) else plain  # fsum raises on inf - inf


def _as_number(value: Any, name: str) -> Any:
    if isinstance(value, (Real, np.bool_)):
        return float(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.astype(np.float64))
    if isinstance(value, Tensor) and not value.is_complex():
        return value
    raise ArgumentError(f"`{name}` must be a real number, tensor or array, not {value!r:.80}.")
