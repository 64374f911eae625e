"""Makes one run of Lightning's predict loop give the predictions of one device, in order."""

from contextlib import ExitStack, nullcontext
from typing import Any

from lightning.pytorch.callbacks import BasePredictionWriter

from gatherlib.exchange import engine
from gatherlib.groups import Group
from gatherlib.integrations.lightning.loader import EvaluationLoader, closing_call
from gatherlib.integrations.patching import replaced


class Prediction:
    """It stands in for some methods of `loop`, until `stack` is closed."""

    def __init__(
        self, loop: Any, loaders: list[EvaluationLoader], group: Group, stack: ExitStack
    ) -> None:
        self._loop, self._loaders, self._group = loop, loaders, group
        self._their_step, self._their_end = loop._predict_step, loop._on_predict_epoch_end
        self._kept: list[tuple[int, int, Any, Any]] = []
        """For each real batch: its loader's index, its place, its indices and its prediction."""
        stack.enter_context(
            replaced(loop, _predict_step=self._step, _on_predict_epoch_end=self._end)
        )

    def _step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        loop = self._loop
        step, counts = self._loaders[dataloader_idx].take_step()
        known = {step.place: step.indices} if step.indices is not None else {}
        with replaced(loop, _get_batch_indices=lambda _: known), self._writers(are_on=counts):
            self._their_step(batch, step.place, dataloader_idx, dataloader_iter)
        loop.epoch_batch_indices[dataloader_idx].clear()
        if (made := loop._predictions[dataloader_idx]) and counts:
            self._kept.append((dataloader_idx, step.place, step.indices, made[0]))
        made.clear()

    def _end(self) -> Any:
        loop = self._loop
        call = closing_call("the end of Lightning's prediction", self._loaders)
        kept = [
            row
            for rows in engine.share_result(self._group, call, lambda: self._kept)
            for row in rows
        ]
        for index, _, indices, prediction in sorted(kept, key=lambda row: row[:2]):
            loop._predictions[index].append(prediction)
            loop.epoch_batch_indices[index] += [] if indices is None else [indices]
        # Every rank has all predictions now, so one writes them.
        with self._writers(are_on=self._group.rank == 0):
            return self._their_end()

    def _writers(self, are_on: bool) -> Any:
        trainer = self._loop.trainer
        others = [x for x in trainer.callbacks if not isinstance(x, BasePredictionWriter)]
        return nullcontext() if are_on else replaced(trainer, callbacks=others)
