"""`Trainer`: Lightning's, whose evaluation loaders are dealt by gatherlib."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning
from lightning.pytorch.trainer.states import RunningStage

import gatherlib
from gatherlib.errors import GatherError
from gatherlib.integrations.lightning.evaluating import Evaluation
from gatherlib.integrations.lightning.loader import EvaluationLoader
from gatherlib.integrations.lightning.predicting import Prediction
from gatherlib.integrations.patching import replaced


class Trainer(lightning.Trainer):
    """Takes the arguments of `lightning.Trainer`. Training is left as it is."""

    logs_per_rank: Collection[str] = ()
    """Names that the ranks may log with different values at an evaluation's end, such as a time."""

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        # The loops are changed only for the run, since a launcher may pickle the trainer before it.
        with ExitStack() as stack:
            if self.world_size > 1:
                connector = self._data_connector
                prepare = partial(self._prepare, connector._prepare_dataloader)
                stack.enter_context(replaced(connector, _prepare_dataloader=prepare))
                for loop in (self.fit_loop.epoch_loop.val_loop, self.validate_loop, self.test_loop):
                    stack.enter_context(
                        replaced(loop, run=partial(_run_loop, loop, loop.run, Evaluation))
                    )
                predict = partial(_run_loop, self.predict_loop, self.predict_loop.run, Prediction)
                stack.enter_context(replaced(self.predict_loop, run=predict))
            return super()._run(*args, **kwargs)

    def _prepare(self, stock: Any, loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        if mode == RunningStage.TRAINING:
            return stock(loader, shuffle, mode)
        is_prepared = isinstance(loader, gatherlib.PreparedLoader)
        mesh = getattr(self.strategy, "_device_mesh", None)
        return EvaluationLoader(loader if is_prepared else gatherlib.prepare(loader, group=mesh))


def _run_loop(loop: Any, run: Any, hooks: type[Evaluation | Prediction]) -> Any:
    loop.setup_data()
    if loop.skip:
        return run()
    combined = loop._combined_loader
    loaders = list(combined.flattened)
    if combined._mode != "sequential" or any(x.prepared.even_batches for x in loaders):
        raise GatherError(
            "The samples of this evaluation's batches cannot be told from padding. Return the "
            "loaders as a list or a dict, and leave out even_batches=True."
        )
    for loader, limit in zip(loaders, loop.max_batches, strict=True):
        loader.limit = limit
    with ExitStack() as stack:
        stack.enter_context(replaced(loop, setup_data=lambda: None))  # Or it would load them anew.
        hooks(loop, loaders, loaders[0].prepared.group, stack)
        return run()
