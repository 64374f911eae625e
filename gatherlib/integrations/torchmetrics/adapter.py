"""`exact`: a torchmetrics metric that leaves out padding, and gathers its states in one call."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar

from torch import Tensor
from torchmetrics import BootStrapper, Metric, MetricCollection, MinMaxMetric

from gatherlib.attribution import rule, unpadding
from gatherlib.attribution.loops import LOOPS, Loop
from gatherlib.errors import ArgumentError, GatherError
from gatherlib.exchange import engine
from gatherlib.exchange.headers import Call
from gatherlib.integrations.torchmetrics.states import States
from gatherlib.loading.loader import checked_loader
from gatherlib.passes.step import Step
from gatherlib.payload.rows import row_counts, split
from gatherlib.payload.tree import unflatten

M = TypeVar("M", bound=Metric | MetricCollection)


def exact(metric: M, loader: Any) -> M:
    """Return `metric`, changed so that it gives what one process gives, pass after pass.

    Update it in the loop over `loader`, with the current batch. `compute` is collective.
    Raises ArgumentError if `metric` is no Metric or MetricCollection, or is exact already.
    """
    if not isinstance(metric, (Metric, MetricCollection)):
        raise ArgumentError(
            f"`exact` needs a Metric or MetricCollection, not a {type(metric).__name__}."
        )
    if any(map(is_exact, metric.modules())):
        raise ArgumentError(
            "This metric is exact already. For another loader, make another metric."
        )
    _refuse(metric, BootStrapper, "resamples each rank's batches with that rank's random numbers")
    adapter = _Adapter(metric, loader)
    vars(metric)["update"] = _Method(adapter.update, metric.update)
    vars(metric)["forward"] = _Method(adapter.forward, metric.forward)
    vars(metric)["compute"] = _Method(adapter.compute, metric.compute)
    return metric


def _refuse(metric: Any, cls: type, reason: str) -> None:
    if any(isinstance(part, cls) for part in metric.modules()):
        raise ArgumentError(
            f"A `{cls.__name__}` {reason}, so it cannot be exact. Keep the rows in a `Collector`, "
            "and give it those."
        )


def is_exact(module: Any) -> bool:
    return isinstance(vars(module).get("forward"), _Method)


class _Method:
    """Stands in for a method, and has its signature, by which a collection passes on keywords."""

    def __init__(self, around: Callable[..., Any], original: Callable[..., Any]) -> None:
        update_wrapper(self, original)
        self._around, self._original = around, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> Any:
        raise ArgumentError(
            "An exact metric is tied to its loader. Copy it before calling `exact`."
        )


class _Adapter:
    def __init__(self, metric: Metric | MetricCollection, loader: Any) -> None:
        self._loader, self._states = checked_loader(loader), States(list(metric.modules()))
        self._name = ", ".join(type(x).__name__ for x in self._states.metrics)
        self._loader.log.has_lasting_accumulator = True
        self._metric = metric
        self._has_extremes = any(isinstance(x, MinMaxMetric) for x in self._states.metrics)
        self._loop: Loop | None = None
        self._began_late = False
        self._is_inside = False  # `forward` calls `update` and `compute`.

    def forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._has_extremes:
            _refuse(self._metric, MinMaxMetric, "that is called keeps one rank's batches' values")
        return self.update(original, *args, **kwargs)

    def update(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return original(*args, **kwargs)
        log = self._loader.log
        loop = rule.latest_loop(log)
        step = rule.latest_step(loop)
        step.origin.check_nothing_skipped()
        self._check_not_behind(loop)
        loop.note_gather(was_inferred=False)
        if step.origin.even_batches and not step.filler:
            args, kwargs = _without_padding(args, kwargs, step)
        self._is_inside = True
        try:
            with self._states.updating(None if step.filler else (log.passes, step.place)):
                return original(*args, **kwargs)
        finally:
            self._is_inside = False

    def _check_not_behind(self, loop: Loop) -> None:
        """A filler's update is undone, which would lose a batch that was read earlier."""
        if self._loop is not loop:
            self._loop, self._began_late = loop, loop.steps > 1
        if self._began_late and loop.has_padding:
            raise GatherError(
                "The metric was not updated at the first step, so batches may have been read "
                "ahead, and this round has padding. Update it at every step, or pass "
                "split_last=True to `prepare`."
            )

    def compute(self, original: Callable[[], Any]) -> Any:
        if self._is_inside:
            return original()
        group, record = self._loader.group, self._loader.log.latest_pass
        call = Call(f"compute of {self._name}", may_wait_long=True)
        if record:
            LOOPS.note_used(record)
            record.run_deferred_checks()
            call = call._replace(pass_fingerprint=record.fingerprint * record.is_complete)
        exports = engine.share_result(group, call, self._states.export)
        self._is_inside = True
        try:
            with self._states.kept(), self._states.merged(exports):
                return original()
        finally:
            self._is_inside = False


def _without_padding(args: Any, kwargs: Any, step: Step) -> Any:
    """Options such as `real=True` are no rows, and pass as they are."""
    tree = split({"args": dict(enumerate(args)), "kwargs": kwargs}, step.size, step.collated)
    fields = {
        path: tree[path]
        for path, count in row_counts(tree)
        if count is not None or isinstance(tree[path], Tensor)
    }
    if rows := unpadding.real_rows(fields, step):
        tree |= {path: field[rows] for path, field in fields.items()}
    cut = unflatten(tree)
    return tuple(cut["args"].values()), cut["kwargs"]
