"""Makes one run of Lightning's validation or test loop exact."""

from contextlib import ExitStack
from functools import cached_property
from itertools import compress
from typing import Any

from torch import Tensor

from gatherlib.errors import GatherError
from gatherlib.exchange import engine
from gatherlib.groups import Group, waiting
from gatherlib.integrations.lightning import belongings, epoch_end, logs, reachable
from gatherlib.integrations.lightning.loader import EvaluationLoader, closing_call
from gatherlib.integrations.patching import replaced
from gatherlib.integrations.torchmetrics.adapter import is_exact
from gatherlib.integrations.torchmetrics.states import Exported, States, updates_of


class Evaluation:
    """It stands in for some methods of `loop`, until `stack` is closed."""

    def __init__(
        self, loop: Any, loaders: list[EvaluationLoader], group: Group, stack: ExitStack
    ) -> None:
        self._trainer, self._results = loop.trainer, loop._results
        self._loaders, self._group, self._logs = loaders, group, logs.Logs()
        self._their_step, self._their_end = loop._evaluation_step, loop.on_run_end
        self._their_log, self._their_store = self._results.log, loop._store_dataloader_outputs
        self._their_gather = self._trainer.strategy.all_gather
        self._place: int | None = None
        self._counts = self._is_kept = True
        """Whether the step is one for logs and metrics, and for the user's own objects."""
        self._has_kept_a_batch = False
        self._changed, self._exports = States([]), [Exported()]
        self._their_hooks = loop._on_evaluation_epoch_end
        self._report: epoch_end.Report | None = None
        stack.enter_context(replaced(self._results, log=self._log))
        stack.enter_context(replaced(self._trainer.strategy, all_gather=self._all_gather))
        stack.enter_context(
            replaced(
                loop,
                _evaluation_step=self._step,
                _store_dataloader_outputs=self._end_loader,
                on_run_end=self._end,
                _on_evaluation_epoch_end=self._run_epoch_end_hooks,
            )
        )

    @cached_property
    def _states(self) -> States:
        """They are found at the first step, since the hooks before it may make metrics."""
        modules = reachable.modules_of(self._trainer)
        exact = {id(part) for x in modules if is_exact(x) for part in x.modules()}
        states = States([x for x in modules if id(x) not in exact])
        self._updates_before = list(map(updates_of, states.metrics))
        self._belongings_before = belongings.Snapshot(self._trainer)
        return states

    def _step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        step, self._counts = self._loaders[dataloader_idx].take_step()
        self._place = step.place
        # A trial may have fewer batches than ranks, and few hooks can do without any.
        is_trial = self._trainer.sanity_checking or self._trainer.fast_dev_run
        self._is_kept = self._counts or bool(is_trial and step.number == 0)
        self._has_kept_a_batch |= self._is_kept
        updating = self._states.updating((dataloader_idx, step.place))
        before = None if self._is_kept else belongings.Snapshot(self._trainer)
        try:
            with updating if self._counts else belongings.metrics_undone(self._trainer):
                self._their_step(batch, step.place, dataloader_idx, dataloader_iter)
        finally:
            self._place, self._counts, self._is_kept = None, True, True
            if before:
                before.restore()

    def _log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        if self._place is None:
            if self._report and name not in self._trainer.logs_per_rank:
                self._report.add(name, value, options)
        elif options["on_epoch"]:
            if not self._counts:
                return
            options = logs.without_sync(options)
            if isinstance(value, Tensor):
                self._logs.add(self._results, hook, name, value, options, self._place)
            elif (hook, name) not in self._logs.metrics:
                numbers = [n for n, metric in enumerate(self._states.metrics) if metric is value]
                self._logs.metrics[hook, name] = numbers, options
        self._their_log(hook, name, value, **options)

    def _all_gather(self, tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        own = tuple(tensor.shape), self._is_kept
        shared = engine.share(self._group, "`self.all_gather`", own)
        if len(set(shared)) > 1:
            raise GatherError(
                "`self.all_gather` needs as many rows on each rank, and without repeated samples "
                "they have not. Keep the rows in a torchmetrics `CatMetric`, or join them at the "
                "epoch's end with `gatherlib.gather`, which takes any number."
            )
        return self._their_gather(tensor, *arguments, **options)

    def _end_loader(self) -> None:
        """Lightning reads a loader's logs as soon as it has ended, so they are reduced now."""
        states, logged, self._logs = self._states, self._logs, logs.Logs()

        def own() -> Any:
            counts = zip(states.metrics, self._updates_before, strict=True)
            return logged, states.export(), [updates_of(m) != before for m, before in counts]

        ended = self._loaders[: (self._results.dataloader_idx or 0) + 1]
        where = f"the end of a loader in Lightning's evaluation, with {len(states.metrics)} metrics"
        shared = engine.share_result(self._group, closing_call(where, ended), own)
        all_logs, exports, changes = zip(*shared, strict=True)
        device = self._trainer.lightning_module.device
        logs.replay(all_logs, self._results, self._their_log, states.metrics, device)
        # A metric that only training has updated keeps each rank's own states.
        is_changed = list(map(any, zip(*changes, strict=True)))
        self._changed = states.only(is_changed)
        self._exports = [list(compress(export, is_changed)) for export in exports]
        with self._changed.kept(), self._changed.merged(self._exports):
            self._their_store()

    def _end(self) -> Any:
        with self._changed.kept(), self._changed.merged(self._exports):
            return self._their_end()

    def _run_epoch_end_hooks(self) -> None:
        """The check comes before Lightning gives the values to loggers and checkpoints."""
        self._report = report = epoch_end.Report({}, self._belongings_before.has_changed())
        try:
            self._their_hooks()
        except GatherError:
            raise
        except Exception as error:  # The user's code may raise anything.
            if self._has_kept_a_batch:
                waiting.announce_error(self._group, error, "end the epoch")
                raise
            named = GatherError(
                f"A hook at the epoch's end raised {error!r} on rank {self._group.rank}, which has "
                "had no batch, so its lists are empty. Use a smaller batch size or a higher limit, "
                "or let the hook do without a batch."
            )
            waiting.announce_error(self._group, named, "end the epoch")
            raise named from error
        call = engine.Call("the end of Lightning's evaluation", may_wait_long=True)
        epoch_end.check(engine.share_result(self._group, call, lambda: report), self._group.rank)
