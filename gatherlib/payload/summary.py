"""A few numbers for each field, which tell whether two ranks hold the same results."""

from numbers import Real
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from gatherlib.payload.codecs import dense
from gatherlib.payload.tree import Path, flatten

_SAMPLED = 16
_TOLERANCE = 1e-3
"""Replicas of one computation may round differently. Integers must be equal."""


class Summary(dict[Path, Any]):
    """For each path: the sum and some sampled elements, and how far each may be off."""

    def add(self, data: Any) -> "Summary":
        """Add one batch's data, and return this summary."""
        for path, field in flatten(data, lambda value, _: isinstance(value, list)).items():
            for leaf in (
                flatten(field, lambda *_: False).values() if isinstance(field, list) else [field]
            ):
                if (values := _numbers(leaf)) is not None and len(values):
                    self[path] = self.get(path, 0) + _summarized(values)
        return self

    def difference(self, other: "Summary") -> Path | None:
        """Return the path of a field that is not the same in `other`, if there is one."""
        for path in self | other:
            if path not in self or path not in other:
                return path
            (mine, slack), (theirs, _) = self[path], other[path]
            if not np.isclose(mine, theirs, 0, np.nan_to_num(slack), equal_nan=True).all():
                return path
        return None


def _numbers(leaf: Any) -> Tensor | None:
    if isinstance(leaf, str):
        return torch.tensor([crc32(leaf.encode(errors="replace"))])
    if isinstance(leaf, Real):
        return torch.tensor([float(leaf)], dtype=torch.float64)
    if isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biuf":
        leaf = torch.from_numpy(np.array(leaf, np.float64 if leaf.dtype.kind == "f" else np.int64))
    if isinstance(leaf, Tensor) and dense.is_dense(leaf) and not leaf.is_complex():
        return dense.local_tensor(leaf).detach().as_subclass(Tensor).reshape(-1)
    return None


def _summarized(values: Tensor) -> Any:
    places = torch.arange(_SAMPLED, device=values.device) * len(values) // _SAMPLED
    wide = values if values.itemsize >= 4 else values.float()
    total, magnitude = wide.sum().item(), wide.abs().sum().item()
    tolerance = (
        max(_TOLERANCE, 4 * torch.finfo(values.dtype).eps) if values.is_floating_point() else 0
    )
    sampled = np.array(wide[places].tolist(), np.float64)
    slack = [magnitude, *(abs(sampled) + magnitude / len(values))]
    return np.array([[total, *sampled], np.multiply(slack, tolerance)])
