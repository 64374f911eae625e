"""What `gather`, `gather_for_metrics` and `reduce` do in training, in an evaluation, and after."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

import gatherlib
from gatherlib.attribution import rule
from gatherlib.attribution.kinds import fields_of
from gatherlib.attribution.loops import LOOPS, Loop
from gatherlib.errors import ArgumentError, GatherError
from gatherlib.exchange import engine
from gatherlib.gathering import gather_whole_pass
from gatherlib.groups import Group
from gatherlib.integrations.accelerate import habits, training
from gatherlib.integrations.accelerate.training import ACTIVITY, TAKEN_FOR_TRAINING, StockPass
from gatherlib.integrations.accelerate.two_way import TwoWayLoader
from gatherlib.payload.rows import row_counts, row_mismatch, split
from gatherlib.payload.tree import flatten, map_fields, unflatten

_MAY_HOLD_A_FILLER = (
    "The evaluation that has just ended had a filler batch, which this data may include. Before "
    "the loop adds to any total, put the line `if loader.step.filler: continue`. That line also "
    "lifts this refusal for data that is not of the loop."
)
_OWN_CONFIGURATION = (
    "If this comes from Accelerate's own `DataLoaderConfiguration`, whose default it is, import "
    "that from `gatherlib.integrations.accelerate` too."
)


class Gathers:
    """The gathers of one Accelerator. `stock` is always Accelerate's own way to make the call."""

    def __init__(self, accelerator: Any, find_group: Callable[[], Group]) -> None:
        self._accelerator, self._find_group = accelerator, find_group
        self._short_batches: habits.ShortBatches | None = None
        self._foreign: StockPass | None = None
        self._kinds_of_training: set[Any] = set()

    @property
    def _group(self) -> Group:
        return self._find_group()

    def gather(
        self,
        data: Any,
        as_objects: bool,
        stock: Callable[[], Any],
        cuts: bool,
        options: dict[str, Any],
    ) -> Any:
        """Return every rank's real rows. `cuts` says that `stock` cuts by the data's length."""
        loop, current = self.innermost()
        if current and not options.keys() & {"loader", "step"} and self._is_training(current, data):
            return stock()
        data = habits.as_objects(data) if as_objects else habits.with_lists_as_fields(data)
        if options.keys() & {"loader", "step"}:
            return gatherlib.gather_for_metrics(data, **options)
        if loop:
            return self._in_evaluation(data, loop, options)
        if current and not (self._recent_loops() or self._has_padded_split()):
            return self._in_mistaken_pass(data, current, stock, cuts)
        return self._after_loops(data, stock if current else None, options)

    def reduce(self, tensor: Any, reduction: str, stock: Callable[[], Any]) -> Any:
        """Return the sum or mean over the ranks that have a real batch."""
        loop, current = self.innermost()
        if loop:
            entries = habits.with_lists_as_fields(map_fields(lambda x: x.unsqueeze(0), tensor))
            return map_fields(partial(_reduced, reduction), self._in_evaluation(entries, loop, {}))
        if not (current and self._is_training(current, tensor)):
            if problem := self._unsettled():
                raise GatherError(problem)
            if current and not self._recent_loops() and not current.is_exact():
                self._refuse_if_evaluating(current)
        return stock()

    def innermost(self) -> tuple[Loop | None, StockPass | None]:
        """Return the innermost loop if gatherlib deals it, or else Accelerate's pass."""
        loop, current = LOOPS.candidates()[0], ACTIVITY.running_pass()
        active = self._accelerator.gradient_state.active_dataloader
        if active is not None and not isinstance(active, TwoWayLoader) and loop is None:
            # Accelerate's own code has made this loader, as its `skip_first_batches` does.
            if self._foreign is None or self._foreign.loader is not active:
                self._foreign = StockPass(active)
            return None, self._foreign
        if loop and current:
            return (loop, None) if loop.stepped_at > current.stepped_at else (None, current)
        return loop, current

    def _is_training(self, current: StockPass, data: Any) -> bool:
        if self._group.size == 1:
            return True
        kinds = tuple(kind for kind, _ in fields_of(flatten(data, _is_list_of_objects)))
        if self._recent_loops() or self._has_padded_split():  # It may be of that, within this step.
            return kinds in self._kinds_of_training and training.is_in_training_mode(
                self._accelerator
            )
        self._kinds_of_training.add(kinds)
        return current.has_trained or not current.loader.end_of_dataloader

    def _in_evaluation(self, data: Any, loop: Loop, options: dict[str, Any]) -> Any:
        config = self._accelerator.parallelism_config
        if config and config.sp_enabled:
            raise GatherError(
                "DeepSpeed's sequence parallelism exchanges batches between ranks, so their "
                "padding cannot be told. Use `gatherlib.gather`, which keeps every row."
            )
        if self._short_batches is None or self._short_batches.loop is not loop:
            self._short_batches = habits.ShortBatches(loop, self._batch_size())
        data = habits.with_rows_for_scalars(self._short_batches.mend(data))
        if LOOPS.is_interleaved(loop) and LOOPS.agree_on_padding():
            options = options | {"step": loop.step}
        try:
            return gatherlib.gather_for_metrics(data, **options)
        except ArgumentError as error:
            if "even_batches=True" in str(error):
                raise ArgumentError(f"{error} {_OWN_CONFIGURATION}") from error
            raise

    def _in_mistaken_pass(
        self, data: Any, current: StockPass, stock: Callable[[], Any], cuts: bool
    ) -> Any:
        """The last round of a pass that was taken for training, and has not trained so far."""
        real, full = current.last_round() or (None, 0)
        size = full // self._group.size
        is_per_sample = real is not None and not row_mismatch(split(data, size), size)
        if not self._is_evaluating(current):
            is_cut = is_per_sample and cuts and current.loader.remainder == real
            current.has_inexact_gather |= not (real == full or is_cut)
            return stock()
        if real is None or not (real == full or is_per_sample):
            raise GatherError(TAKEN_FOR_TRAINING)
        current.check_data(self._group)
        own = min(max(real - self._group.rank * size, 0), size)
        return gatherlib.gather(
            data if real == full else _first_rows(data, own, size), group=self._group
        )

    def _after_loops(
        self, data: Any, stock: Callable[[], Any] | None, options: dict[str, Any]
    ) -> Any:
        """Only all ranks together can tell whether this is data of a pass, or of no loader."""
        recent = self._recent_loops()
        fitting = {loop.name for loop in recent if rule.is_whole_pass(data, loop)}
        notes = engine.share(self._group, "gathering after a loop", (fitting, self._unsettled()))
        whole = [x for x in recent if all(x.name in names for names, _ in notes)]
        if whole and not (whole[0].has_padding and whole[0].kinds.has_rows_per_sample):
            if whole[1:]:  # The rule refuses, unless all would do the same to the rows.
                return gatherlib.gather_for_metrics(data, **options)
            return gather_whole_pass(data, whole[0], **options)
        if whole:
            raise GatherError(
                "This data is as long as the pass that has just ended, whose rows were gathered "
                "in its loop. If it is of that pass, pass `loader=`. If it is not, use "
                "`gatherlib.gather`."
            )
        if all(problem for _, problem in notes):
            raise GatherError(notes[0][1])
        if stock and not self._has_padded_split():
            return stock()
        return gatherlib.gather(self._without_split_padding(data), group=self._group, **options)

    def _without_split_padding(self, data: Any) -> Any:
        if not (ACTIVITY.split and self._has_padded_split()):
            return data
        real, size = ACTIVITY.split
        counts = {count for _, count in row_counts(split(data, size))}
        if counts == {size}:
            return _first_rows(data, real, size)
        if any(count and count % size == 0 for count in counts):
            raise GatherError(
                "`split_between_processes` has padded the parts, and this data has not one row for "
                "each item. Leave `apply_padding` out: these gathers take parts of any length."
            )
        return data

    def _has_padded_split(self) -> bool:
        is_recent = ACTIVITY.split_at > ACTIVITY.trained_at and not self._recent_loops()
        return bool(ACTIVITY.split) and is_recent

    def _recent_loops(self) -> list[Loop]:
        """The evaluations that have ended since the script last trained, or split other data."""
        since = max(ACTIVITY.trained_at, ACTIVITY.split_at)
        return [loop for loop in LOOPS.candidates()[1] if loop.stepped_at > since]

    def _unsettled(self) -> str | None:
        """Return why a total that is gathered now may include padding, if it may."""
        for loop in self._recent_loops():
            if loop.has_padding and not loop.steps_read and (loop.was_exhausted or loop.steps > 1):
                return _MAY_HOLD_A_FILLER
        for ended in ACTIVITY.passes[-1:]:
            is_latest = ended.was_exhausted and ended.stepped_at == ACTIVITY.trained_at
            is_idle = is_latest and not (ended.has_trained or self._recent_loops())
            if is_idle and self._group.size > 1 and not ended.is_exact():
                return TAKEN_FOR_TRAINING
        return None

    def _is_evaluating(self, current: StockPass) -> bool:
        """In its first step, a gather may yet be followed by the first backward pass."""
        return current.steps > 1 or not training.is_in_training_mode(self._accelerator)

    def _refuse_if_evaluating(self, current: StockPass) -> None:
        if self._is_evaluating(current):
            raise GatherError(TAKEN_FOR_TRAINING)
        current.has_inexact_gather = True

    def _batch_size(self) -> int | None:
        loader = self._accelerator.gradient_state.active_dataloader
        original = getattr(loader, "original", None)
        size = getattr(getattr(original, "batch_sampler", None), "batch_size", None)
        return size // self._group.size if size and self._accelerator.split_batches else size


def _first_rows(data: Any, rows: int, size: int) -> Any:
    tree = split(data, size)
    for path, _ in list(row_counts(tree)):
        tree[path] = (
            gatherlib.Rows(tree[path][:rows])
            if isinstance(tree[path], (list, tuple))
            else tree[path][:rows]
        )
    return habits.with_lists_as_fields(unflatten(tree))


def _reduced(reduction: str, entries: Tensor) -> Tensor:
    total = entries.sum(0, dtype=entries.dtype)
    return total / len(entries) if reduction == "mean" else total


def _is_list_of_objects(container: Any, _: object) -> bool:
    return isinstance(container, list) and not (container and isinstance(container[0], Tensor))
