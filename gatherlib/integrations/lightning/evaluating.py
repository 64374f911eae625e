"""Makes one run of Lightning's validation or test loop exact."""

from contextlib import ExitStack
from itertools import compress
from typing import Any

from torch import Tensor

from gatherlib.exchange import engine
from gatherlib.groups import Group
from gatherlib.integrations.lightning import logs
from gatherlib.integrations.lightning.loader import EvaluationLoader, closing_call
from gatherlib.integrations.patching import replaced
from gatherlib.integrations.torchmetrics.adapter import is_exact
from gatherlib.integrations.torchmetrics.states import Exported, States, updates_of


class Evaluation:
    """It stands in for some methods of `loop`, until `stack` is closed."""

    def __init__(
        self, loop: Any, loaders: list[EvaluationLoader], group: Group, stack: ExitStack
    ) -> None:
        self._loaders, self._group = loaders, group
        self._module, self._results = loop.trainer.lightning_module, loop._results
        exact = [part for x in self._module.modules() if is_exact(x) for part in x.modules()]
        self._states, self._logs = States(self._module, skip=exact), logs.Logs()
        self._updates_before = list(map(updates_of, self._states.metrics))
        self._their_step, self._their_end = loop._evaluation_step, loop.on_run_end
        self._their_log, self._their_store = self._results.log, loop._store_dataloader_outputs
        self._place: int | None = None
        self._counts = True
        self._changed, self._exports = self._states.only([]), [Exported()]
        stack.enter_context(replaced(self._results, log=self._log))
        stack.enter_context(
            replaced(
                loop,
                _evaluation_step=self._step,
                _store_dataloader_outputs=self._end_loader,
                on_run_end=self._end,
            )
        )

    def _step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        step, self._counts = self._loaders[dataloader_idx].take_step()
        self._place = step.place
        try:
            with self._states.updating((dataloader_idx, step.place) if self._counts else None):
                self._their_step(batch, step.place, dataloader_idx, dataloader_iter)
        finally:
            self._place = None

    def _log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        if self._place is not None and isinstance(value, Tensor) and options["on_epoch"]:
            if not self._counts:
                return
            options = logs.without_sync(options)
            self._logs.add(self._results, hook, name, value, options, self._place)
        self._their_log(hook, name, value, **options)

    def _end_loader(self) -> None:
        """Lightning reads a loader's logs as soon as it has ended, so they are reduced now."""
        states, entries, self._logs = self._states, self._logs.entries, logs.Logs()

        def own() -> Any:
            counts = zip(states.metrics, self._updates_before, strict=True)
            return entries, states.export(), [updates_of(m) != before for m, before in counts]

        ended = self._loaders[: (self._results.dataloader_idx or 0) + 1]
        call = closing_call("the end of a loader in Lightning's evaluation", ended)
        all_entries, exports, changes = zip(
            *engine.share_result(self._group, call, own), strict=True
        )
        logs.replay(all_entries, self._results, self._their_log, self._module.device)
        # A metric that only training has updated keeps each rank's own states.
        is_changed = list(map(any, zip(*changes, strict=True)))
        self._changed = states.only(is_changed)
        self._exports = [list(compress(export, is_changed)) for export in exports]
        with self._changed.kept(), self._changed.merged(self._exports):
            self._their_store()

    def _end(self) -> Any:
        with self._changed.merged(self._exports):
            outputs = self._their_end()
        if self._group.rank:  # What nothing has reset must not count once for each rank later.
            for metric in self._changed.metrics:
                metric.reset()
        return outputs
