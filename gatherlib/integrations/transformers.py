"""Exact evaluation and exact epochs for transformers' Trainer."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import transformers
from transformers.trainer_pt_utils import find_batch_size

import gatherlib
from gatherlib.integrations.accelerate.metrics import as_objects, through_tensors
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
    model: Any
    prediction_step: Any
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
        current = _Pass(self._prepared[1], self.accelerator, as_rows)
        self.gather_function, own_step = current.gather, self.prediction_step

        # Around the outermost method, so that it sees what a subclass returns.
        def prediction_step(model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            if getattr(self.args, "predict_with_generate", False) and current.step.place:
                _settle(self.model.generation_config)
            size = find_batch_size(inputs)
            result = own_step(model, inputs, *arguments, **options)
            current.after_prediction(result[0], size)
            return result

        # Each batch's loss must be its own mean, not a share of its round's.
        with (
            _replaced(self.args, average_tokens_across_devices=False),
            _replaced(self, prediction_step=prediction_step),
        ):
            trainer: Any = super()
            output = trainer.evaluation_loop(current, *arguments, **options)
        return output._replace(num_samples=sum(gatherlib.gather(current.samples)))


def _settle(config: Any) -> None:
    """Seq2SeqTrainer fills in defaults after the first batch, and that changes the length limit."""
    config.update(**config._get_default_generation_params(), defaults_only=True)


class Trainer(ExactEvaluation, transformers.Trainer):
    """`transformers.Trainer` with exact evaluation."""


class Seq2SeqTrainer(ExactEvaluation, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` with exact evaluation."""


class _Pass:
    """The loader and the gather function that Trainer's own loop is given."""

    def __init__(self, loader: gatherlib.PreparedLoader[Any], accelerator: Any, as_rows: bool):
        self._loader, self._accelerator, self._as_rows = loader, accelerator, as_rows
        self.end_of_dataloader = False
        self.samples = 0
        self._loss: Any = None

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        state = self._accelerator.gradient_state  # `batch_eval_metrics` asks it for the last step.
        state._add_dataloader(self)
        try:
            for batch in self._loader:
                self.end_of_dataloader = self._loader.step.last
                with _replaced(self._accelerator, **self._safe_methods()):
                    yield batch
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
        return self._gather_for_metrics(data, self._as_rows and isinstance(data, list))

    def _gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        gather = partial(gatherlib.gather_for_metrics, step=self._loader.step, pad_value=_PAD)
        return (
            gather(as_objects(input_data))
            if use_gather_object
            else through_tensors(input_data, gather)
        )

    def _safe_methods(self) -> dict[str, Any]:
        """Subclasses gather on their own, and Accelerate's gathers abort on a short batch."""
        if self._loader.group.size == 1:
            gather = self._accelerator.gather
        else:
            gather = partial(through_tensors, gather=gatherlib.gather)
        return {
            "gather": gather,
            "gather_for_metrics": self._gather_for_metrics,
            "pad_across_processes": self._accelerator.pad_across_processes,
        }


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: value for name, value in vars(owner).items() if name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)
