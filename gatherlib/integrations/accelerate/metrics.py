"""Where Accelerate reads data differently from gatherlib, and its users rely on that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

import gatherlib
from gatherlib.attribution import rule
from gatherlib.attribution.loops import LOOPS, Loop
from gatherlib.exchange import engine
from gatherlib.groups import Group
from gatherlib.payload import containers
from gatherlib.payload.containers import Container, Fields
from gatherlib.payload.rows import row_counts, split
from gatherlib.payload.tree import flatten, map_fields, unflatten


def with_lists_as_fields(data: Any) -> Any:
    """If `data` holds only tensors, its lists are structure, whatever their lengths."""

    def describe(container: Any) -> Container:
        if type(container) is list:
            return Container("list", lambda items: Fields(items.values()))
        return containers.of_class(container)

    if type(data) is Tensor:
        return data
    tree = flatten(data, _holds_no_fields, describe)
    has_list = any(x.name == "list" for x in tree.values() if type(x) is Container)
    return unflatten(tree) if has_list and _holds_only_tensors(tree) else data


def as_objects(data: Any) -> Any:
    """What `use_gather_object=True` means: the items are the samples."""
    is_sequence = isinstance(data, (list, tuple)) or (
        isinstance(data, (Tensor, np.ndarray)) and data.ndim
    )
    return gatherlib.Rows(data) if is_sequence else data


def is_of_no_loader(data: Any, group: Group) -> bool:
    """Outside any loop: whether this is a plain value, for which every rank's entry counts."""
    _, candidates = LOOPS.candidates()
    if not candidates:
        return True
    loop = candidates[0]
    rows = max((count or 0 for _, count in row_counts(split(data, None))), default=0)
    fits = [rule.is_whole_pass(data, x) for x in candidates if x.record.group is group]
    # Rows per batch or per token, or batches that were listed first, would bring their filler.
    has_rows = rows > 1 or (rows == 1 and any(run.size == 1 for run in loop.runs))
    is_of_pass = has_rows and (not loop.was_used or 1 < rows == loop.steps)
    notes = engine.share(group, "gathering after a loop", (fits, is_of_pass, loop.has_padding))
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
        self._passes: WeakKeyDictionary[Loop, _History] = WeakKeyDictionary()

    def trim(self, data: Any, loop: Loop, batch_size: Callable[[], int | None]) -> Any:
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

        is_tensors = _holds_only_tensors(flatten(data, _holds_no_fields))
        return map_fields(trim_one, data) if is_tensors else data

    def __reduce__(self) -> tuple[Any, ...]:
        return RepeatedLosses, ()


def _is_constant(tensor: Tensor | None) -> bool:
    return tensor is not None and bool((tensor == tensor[0]).all() or tensor.isnan().all())


def _holds_no_fields(container: Any, _: object) -> bool:
    is_list = isinstance(container, list)
    return is_list and (isinstance(container, gatherlib.Rows) or not container)


def _holds_only_tensors(tree: Any) -> bool:
    return all(isinstance(node, (Tensor, Container)) for node in tree.values())
