"""Where Accelerate reads data differently from gatherlib, and its users rely on that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from accelerate.utils import recursively_apply
from torch import Tensor

import gatherlib
from gatherlib import attribution, engine
from gatherlib.groups import Group
from gatherlib.loading import loops


def through_tensors(data: Any, gather: Callable[[Any], Any]) -> Any:
    """Gather `data`. If it holds only tensors, its lists are structure, whatever their lengths."""
    if type(data) is Tensor or not (_holds_only_tensors(data) and _holds_list(data)):
        return gather(data)
    # As a dict, a list keeps its places in the error messages, and is never taken for rows.
    gathered = gather(_lists_as_dicts(data))
    return None if gathered is None else _lists_restored(data, gathered)


def as_objects(data: Any) -> Any:
    """What `use_gather_object=True` means: the items are the samples."""
    is_sequence = isinstance(data, (list, tuple)) or (
        isinstance(data, (Tensor, np.ndarray)) and data.ndim
    )
    return gatherlib.Rows(data) if is_sequence else data


def is_of_no_loader(data: Any, group: Group) -> bool:
    """Outside any loop: whether this is a plain value, for which every rank's entry counts."""
    candidates = loops.recent()
    if not candidates:
        return True
    loop = candidates[0]
    record, rows = loop.record, _most_rows(data)
    fits = [attribution.fits(data, x) for x in candidates if x.record.group is group]
    # Rows per batch or per token, or batches that were listed first, would bring their filler.
    has_rows = rows > 1 or (rows == 1 and any(run.size == 1 for run in record.runs))
    is_of_pass = has_rows and (not loop.is_settled or 1 < rows == record.steps)
    notes = engine.share(group, "gathering after a loop", (fits, is_of_pass, record.has_padding))
    fit, of_pass, padding = zip(*notes, strict=True)
    if any(map(all, zip(*fit, strict=False))):
        return False
    if all(of_pass) and any(padding):
        raise gatherlib.GatherError(
            "The loop has ended, and its last round had padding, which this data may include: it "
            "has not one row for each row yielded. Gather inside the loop, or use a "
            "`gatherlib.Collector` or `Mean`. For batches that were listed first, pass `step=`. If "
            "the data does not come from the loop, use `accelerator.gather`."
        )
    return True


def _most_rows(data: Any) -> int:
    if isinstance(data, (list, np.ndarray, Tensor)):
        return len(data) if getattr(data, "ndim", 1) else 0
    children = _children(data) if isinstance(data, (Mapping, tuple)) else ()
    return max(map(_most_rows, children), default=0)


@dataclass
class _History:
    """The tensors of a pass, told apart by their turn within a step."""

    batch_size: int | None
    step: int = 0
    turn: int = 0
    first: dict[int, Tensor | None] = field(default_factory=dict)
    """Each one on a full batch, if it had one value per sample there."""


class RepeatedLosses:
    """Cuts `loss.repeat(batch_size)` down to the samples of a short batch."""

    def __init__(self) -> None:
        self._passes: WeakKeyDictionary[loops.Loop, _History] = WeakKeyDictionary()

    def trim(self, data: Any, loop: loops.Loop, batch_size: Callable[[], int | None]) -> Any:
        history = self._passes.get(loop) or self._passes.setdefault(loop, _History(batch_size()))
        size, full = loop.step.size if loop.step else None, history.batch_size
        if not (size and full) or (size >= full and history.step not in (0, loop.steps)):
            return data
        if history.step != loop.steps:
            history.step, history.turn = loop.steps, 0

        def trim_one(tensor: Tensor) -> Tensor:
            history.turn += 1
            now = tensor if tensor.shape == (full,) else None
            if size >= full:  # Values are read only on a short batch, since that waits for a GPU.
                history.first[history.turn] = None if now is None else now.detach().clone()
                return tensor
            is_repeat = _is_constant(now) and _is_constant(history.first.get(history.turn, now))
            return tensor[:size] if is_repeat else tensor

        return recursively_apply(trim_one, data) if _holds_only_tensors(data) else data

    def __reduce__(self) -> tuple[Any, ...]:
        return RepeatedLosses, ()


def _is_constant(tensor: Tensor | None) -> bool:
    return tensor is not None and bool((tensor == tensor[0]).all() or tensor.isnan().all())


def _children(data: Any) -> Any:
    return data.values() if isinstance(data, Mapping) else data


def _holds_only_tensors(data: Any) -> bool:
    if isinstance(data, gatherlib.Rows) or not isinstance(data, (Mapping, list, tuple)):
        return isinstance(data, Tensor)
    return bool(data) and all(map(_holds_only_tensors, _children(data)))


def _holds_list(data: Any) -> bool:
    is_leaf = isinstance(data, Tensor)
    return not is_leaf and (isinstance(data, list) or any(map(_holds_list, _children(data))))


def _lists_as_dicts(data: Any) -> Any:
    if isinstance(data, Tensor):
        return data
    items = data.items() if isinstance(data, Mapping) else enumerate(data)
    return {key: _lists_as_dicts(value) for key, value in items}


def _lists_restored(model: Any, gathered: Any) -> Any:
    def leaves(node: Any) -> list[Tensor]:
        return [node] if isinstance(node, Tensor) else [t for v in node.values() for t in leaves(v)]

    tensors = iter(leaves(gathered))
    return recursively_apply(lambda _: next(tensors), model)
