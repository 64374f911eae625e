"""Exact evaluation and exact epochs for transformers' Trainer."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers.trainer_pt_utils import find_batch_size

import gatherlib
from gatherlib.integrations.accelerate.metrics import through_tensors
from gatherlib.loading import samplers
from gatherlib.planning.steps import check_count
from gatherlib.training.counting import count_up_to

__all__ = ["ExactEpochs", "ExactEvaluation", "Seq2SeqTrainer", "Trainer"]

_log = logging.getLogger("gatherlib")
_PAD = -100  # What Trainer pads with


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


class ExactEvaluation:
    """Put it before any Trainer class, and `evaluate` and `predict` give what one process gives."""

    accelerator: Any
    args: Any
    _pass: "_Pass | None" = None
    _prepared: "tuple[Any, gatherlib.PreparedLoader[Any]] | None" = None

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        parallelism = self.accelerator.parallelism_config
        if parallelism and parallelism.non_data_parallel_size > 1:
            raise gatherlib.GatherError(
                "Trainer scales the loss of a tensor- or context-parallel model across ranks, so "
                "it cannot be made exact here. Evaluate in your own loop, with `group=` the mesh."
            )
        if not (self._prepared and self._prepared[0] is dataloader):  # Persistent workers
            self._prepared = dataloader, gatherlib.prepare(dataloader)
        as_rows = self.args.eval_use_gather_object
        self._pass = current = _Pass(self._prepared[1], self.accelerator, as_rows)
        self.gather_function = current.gather
        # Each batch's loss must be its own mean, not a share of its round's.
        with _replaced(self.args, "average_tokens_across_devices", False):
            trainer: Any = super()
            output = trainer.evaluation_loop(current, *arguments, **options)
        self._pass = None
        return output._replace(num_samples=sum(gatherlib.gather(current.samples)))

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        trainer: Any = super()
        size = find_batch_size(inputs)
        result = trainer.prediction_step(model, inputs, *arguments, **options)
        if self._pass is not None:
            self._pass.after_prediction(result[0], size)
        return result


class Trainer(ExactEvaluation, transformers.Trainer):
    """`transformers.Trainer` with exact evaluation."""


class Seq2SeqTrainer(ExactEvaluation, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` with exact evaluation."""


class _Pass:
    """The loader and the gather function that Trainer's own loop is given."""

    def __init__(self, loader: gatherlib.PreparedLoader[Any], accelerator: Any, as_rows: bool):
        self._loader, self._accelerator, self._as_rows = loader, accelerator, as_rows
        self.dataset = getattr(loader, "dataset", None)
        self.end_of_dataloader = False
        self.samples = 0
        self._loss: Any = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        state = self._accelerator.gradient_state  # `batch_eval_metrics` asks it for the last step.
        state._add_dataloader(self)
        try:
            for batch in self._loader:
                self.end_of_dataloader = self._loader.step.last
                try:
                    yield batch
                finally:
                    vars(self._accelerator).pop("pad_across_processes", None)
        finally:
            state._remove_dataloader(self)

    def after_prediction(self, loss: Any, size: int | None) -> None:
        step = self._loader.step
        rows = step.size or size or 1
        self.samples += 0 if step.filler else rows
        self._loss = None if loss is None else loss.repeat(rows)
        # For the rest of the step. Our gather pads, and does so after the user's
        # `preprocess_logits_for_metrics`, which then sees what it would in one process.
        self._accelerator.pad_across_processes = lambda tensor, **_: tensor

    def gather(self, data: Any) -> Any:
        if self._loss is not None:  # Trainer gathers the loss first, repeated for a full batch.
            data, self._loss = self._loss, None

        def gather(data: Any) -> Any:
            return gatherlib.gather_for_metrics(data, step=self._loader.step, pad_value=_PAD)

        if self._as_rows and isinstance(data, list):
            return gather(gatherlib.Rows(data))
        return through_tensors(data, gather)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
