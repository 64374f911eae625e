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
        self._batches = 0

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
        self._batches = _batches_done(state, window, self._length) if self._length else 0

    def on_substep_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._batches += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._batches += 1
        if self._is_needed:
            state.epoch = self._batches / self._length if self._length else 0.0


def _batches_done(state: Any, window: int, length: int) -> int:
    """Those before a checkpoint. Past a stream's first pass, Trainer resumes at a pass's start."""
    passes, steps = divmod(int(state.global_step), -(-length // window))
    unbroken, saved = passes * length + steps * window, round((state.epoch or 0) * length)
    # The saved epoch also knows of earlier resumes, unless that run did not have this callback.
    return saved if unbroken - window <= saved <= state.global_step * window else unbroken


def _count(loader: Any, limit: int) -> int | None:
    # Accelerate's loaders count their passes, and stay "active" if one is left early.
    epoch = loader.iteration
    try:
        return count_up_to(loader, limit)
    finally:
        loader.end()
        loader.set_epoch(epoch)
