"""Trainer's epoch, counted in passes over a stream."""

import logging
from typing import Any

import transformers

from gatherlib.loading.sources import samplers
from gatherlib.loading.sources.counting import count_up_to
from gatherlib.planning.steps import check_count

_log = logging.getLogger("gatherlib")


class ExactEpochs(transformers.TrainerCallback):
    """Makes `state.epoch` count passes over a stream, where Trainer divides by `max_steps`.

    It reads the stream once, for no longer than the run, unless `batches_per_epoch` gives the
    batches that one device gets in one pass.
    """

    def __init__(self, batches_per_epoch: int | None = None) -> None:
        if batches_per_epoch is not None:
            check_count("`batches_per_epoch`", batches_per_epoch)
        self._given = batches_per_epoch
        self._is_needed = False
        self._length: int | None = None
        self._passes = self._batches = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        loader, window = others["train_dataloader"], args.gradient_accumulation_steps
        self._is_needed = samplers.is_stream(loader)
        if not self._is_needed:
            return
        self._length = self._given or _count(loader, state.max_steps * window)
        if self._length is None:
            _log.warning(
                "The stream is longer than the run, so the epoch is logged as 0. For the "
                "fraction, pass `batches_per_epoch` to ExactEpochs."
            )
        steps_per_epoch = -(-(self._length or 0) // window) or state.max_steps + 1
        self._passes, steps = divmod(state.global_step, steps_per_epoch)  # After a checkpoint
        self._batches = steps * window

    def on_substep_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._batches += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._batches += 1
        if self._is_needed:
            length = self._length
            done = length and self._passes * length + min(self._batches, length)
            state.epoch = done / length if done and length else float(self._passes)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._passes, self._batches = self._passes + 1, 0


def _count(loader: Any, limit: int) -> int | None:
    # Accelerate's loaders count their passes, and stay "active" if one is left early.
    epoch = loader.iteration
    try:
        return count_up_to(loader, limit)
    finally:
        loader.end()
        loader.set_epoch(epoch)
