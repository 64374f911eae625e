"""Exact evaluation for transformers' Trainer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import transformers
from transformers.trainer_pt_utils import find_batch_size

import gatherlib
from gatherlib.integrations.accelerate.habits import as_objects, with_lists_as_fields
from gatherlib.integrations.patching import replaced

_PAD = -100  # What Trainer pads with


class ExactEvaluation:
    """Put it before any Trainer class, and `evaluate` and `predict` give what one process gives."""

    accelerator: Any
    args: Any
    model: Any
    prediction_step: Any
    eval_data_is_sharded = False
    """Set it if each rank's evaluation data holds its own part already."""
    _prepared: "tuple[Any, gatherlib.PreparedLoader[Any]] | None" = None

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        trainer: Any = super()
        with self._keeping_originals():
            return trainer.evaluate(*arguments, **options)

    def predict(self, *arguments: Any, **options: Any) -> Any:
        trainer: Any = super()
        with self._keeping_originals():
            return trainer.predict(*arguments, **options)

    def _keeping_originals(self) -> AbstractContextManager[None]:
        """Accelerate's loader has lost the user's class, and may hold only a part of a stream."""
        prepare, config = self.accelerator.prepare_data_loader, self.accelerator.dataloader_config

        def prepare_and_keep(loader: Any, *arguments: Any, **options: Any) -> Any:
            theirs = prepare(loader, *arguments, **options)
            if theirs is not loader:
                vars(theirs).update(original=loader, asks_to_dispatch=bool(config.dispatch_batches))
            return theirs

        return replaced(self.accelerator, prepare_data_loader=prepare_and_keep)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        parallelism = self.accelerator.parallelism_config
        if parallelism and parallelism.non_data_parallel_size > 1:
            raise gatherlib.GatherError(
                "Trainer scales the loss of a tensor- or context-parallel model across ranks, so "
                "it cannot be made exact here. Evaluate in your own loop, with `group=` the mesh."
            )
        if not (self._prepared and self._prepared[0] is dataloader):  # Persistent workers
            self._prepared = (
                dataloader,
                gatherlib.prepare(dataloader, sharded=self.eval_data_is_sharded),
            )
        as_rows = self.args.eval_use_gather_object
        current = _EvaluationLoader(self._prepared[1], self.accelerator, as_rows)
        self.gather_function, own_step = current.gather, self.prediction_step

        # Around the outermost method, so that it sees what a subclass returns.
        def prediction_step(model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            if getattr(self.args, "predict_with_generate", False) and current.step.place:
                _fill_generation_defaults(self.model.generation_config)
            size = find_batch_size(inputs)
            result = own_step(model, inputs, *arguments, **options)
            current.after_prediction(result[0], size)
            return result

        # Each batch's loss must be its own mean, not a share of its round's.
        with (
            replaced(self.args, average_tokens_across_devices=False),
            replaced(self, prediction_step=prediction_step),
        ):
            trainer: Any = super()
            output = trainer.evaluation_loop(current, *arguments, **options)
        return output._replace(num_samples=sum(gatherlib.gather(current.samples)))


def _fill_generation_defaults(config: Any) -> None:
    """Seq2SeqTrainer fills in defaults after the first batch, and that changes the length limit."""
    config.update(**config._get_default_generation_params(), defaults_only=True)


class Trainer(ExactEvaluation, transformers.Trainer):
    """`transformers.Trainer` with exact evaluation."""


class Seq2SeqTrainer(ExactEvaluation, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` with exact evaluation."""


class _EvaluationLoader:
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
                with replaced(self._accelerator, **self._safe_methods()):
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
        data = (as_objects if use_gather_object else with_lists_as_fields)(input_data)
        return gatherlib.gather_for_metrics(data, step=self._loader.step, pad_value=_PAD)

    def _safe_methods(self) -> dict[str, Any]:
        """Subclasses gather on their own, and Accelerate's gathers abort on a short batch."""
        is_alone = self._loader.group.size == 1
        return {
            "gather": self._accelerator.gather if is_alone else _gather,
            "gather_for_metrics": self._gather_for_metrics,
            "pad_across_processes": self._accelerator.pad_across_processes,
        }


def _gather(tensor: Any) -> Any:
    return gatherlib.gather(with_lists_as_fields(tensor))
