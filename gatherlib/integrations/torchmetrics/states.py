"""The states of some metrics: which batch added what, and how the ranks' are merged."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from itertools import compress
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum
from torchmetrics.wrappers import Running

from gatherlib.errors import ArgumentError
from gatherlib.integrations.patching import replaced
from gatherlib.loading.sources import fingerprint

Order: TypeAlias = tuple[int, ...]
"""Batches sorted by it are in the order of one process."""

Exported: TypeAlias = list[tuple[int, dict[str, Any]]]
"""For each metric, its number of updates and its states."""


class States:
    """Those of every Metric among `modules`."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self.metrics = [x for x in modules if isinstance(x, Metric)]
        self._collections = [x for x in modules if isinstance(x, MetricCollection)]
        self._lists = [
            (metric, name)
            for metric in self.metrics
            for name in _state_names(metric)
            if isinstance(metric._defaults[name], list)
        ]
        self._orders: dict[tuple[int, str], list[Order]] = {(id(m), n): [] for m, n in self._lists}

    def only(self, is_chosen: Iterable[bool]) -> "States":
        """Return those of the chosen metrics, for `merged` and `kept`."""
        chosen = copy(self)
        chosen.metrics = list(compress(self.metrics, is_chosen))
        return chosen

    @contextmanager
    def updating(self, order: Order | None) -> Iterator[None]:
        """Note the batch of what the block adds to list states. For None, undo all that it does."""
        before = [_snapshot(metric) for metric in self.metrics] if order is None else []
        self._note(())  # A metric may have been reset, or updated by others.
        # A collection's first update groups the metrics whose states are equal, maybe by chance.
        ungrouped = [x for x in self._collections if not x._groups_checked]
        try:
            with ExitStack() as stack:
                for collection in ungrouped:
                    stack.enter_context(replaced(collection, _equal_metric_states=_update_alike))
                yield
        finally:
            for metric, snapshot in zip(self.metrics, before, strict=False):
                vars(metric).update(snapshot)
            self._note(order or ())

    def export(self) -> Exported:
        self._share_states()
        self._note(())
        packed: dict[int, Any] = {}  # A collection's metrics share states, which travel once.

        def state_of(metric: Metric, name: str) -> Any:
            state = getattr(metric, name)
            if (id(metric), name) not in self._orders:
                return state
            if id(state) not in packed:
                packed[id(state)] = self._orders[id(metric), name], *_as_one(state)
            return packed[id(state)]

        return [
            (updates_of(m), {name: state_of(m, name) for name in _state_names(m)})
            for m in self.metrics
        ]

    @contextmanager
    def merged(self, exports: Sequence[Exported]) -> Iterator[None]:
        """In the block, the metrics have the states of all ranks, and do not synchronise."""
        if any(isinstance(metric, Running) for metric in self.metrics):
            raise ArgumentError(
                "A `Running` metric keeps the latest batches of one rank, so it cannot be exact. "
                "Use the metric that it wraps."
            )
        flags = [
            {"_to_sync": m._to_sync, "sync_on_compute": m.sync_on_compute} for m in self.metrics
        ]
        for metric, of_ranks in zip(self.metrics, zip(*exports, strict=True), strict=True):
            vars(metric).update(_to_sync=False, sync_on_compute=False, _computed=None)
            # A rank without a batch has only defaults, which may even have another shape.
            if states := [own for updates, own in of_ranks if updates]:
                merged = {
                    name: _merge(metric, name, [x[name] for x in states]) for name in states[0]
                }
                vars(metric).update(merged, _update_count=sum(updates for updates, _ in of_ranks))
        try:
            yield
        finally:
            for metric, own in zip(self.metrics, flags, strict=True):
                vars(metric).update(own, _computed=None)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Put the states back after the block, which may replace them, unless it resets them."""
        before = [
            {x: vars(m)[x] for x in (*_state_names(m), "_update_count")} for m in self.metrics
        ]
        try:
            yield
        finally:
            for metric, own in zip(self.metrics, before, strict=True):
                vars(metric).update(own if metric.update_count else {})

    def _note(self, order: Order) -> None:
        if self._lists:
            self._share_states()
        for metric, name in self._lists:
            orders, state = self._orders[id(metric), name], getattr(metric, name)
            length = len(state) if isinstance(state, list) else 1
            orders[length:] = []
            orders += [order] * (length - len(orders))

    def _share_states(self) -> None:
        """A collection updates one metric of each group. This points the others at its states."""
        for collection in self._collections:
            collection.values(copy_state=False)


def updates_of(metric: Metric) -> int:
    return int(metric._num_vals_seen if isinstance(metric, Running) else metric.update_count)


def _update_alike(one: Metric, other: Metric) -> bool:
    """Whether two metrics have the same states after any batch, so that one can stand for both."""
    settings = [name for name in vars(one).keys() & vars(other).keys() if not name.startswith("_")]
    values = [(vars(one)[name], vars(other)[name]) for name in settings]
    return (
        type(one).update is type(other).update
        and all(_is_same(a, b) for a, b in values if not callable(a))
        and all(_is_same(x, other._buffers.get(name)) for name, x in one._buffers.items())
        and MetricCollection._equal_metric_states(one, other)
    )


def _is_same(one: Any, other: Any) -> bool:
    return fingerprint.of_value(one) == fingerprint.of_value(other)


def _state_names(metric: Metric) -> list[str]:
    """A ClasswiseWrapper also lists the states of the metric in it, which are not its own."""
    return [name for name in metric._defaults if name in vars(metric)]


def _snapshot(metric: Metric) -> dict[str, Any]:
    states = {name: getattr(metric, name) for name in _state_names(metric)}
    copies = {name: x.clone() if isinstance(x, Tensor) else list(x) for name, x in states.items()}
    return copies | {"_update_count": metric.update_count}


def _as_one(items: Any) -> tuple[Any, list[int] | None]:
    """One tensor travels much faster than many. Returns it and their lengths, or the items."""
    items = items if isinstance(items, list) else [items]
    if not all(isinstance(x, Tensor) and x.dim() for x in items):
        return items, None
    is_alike = len({(x.dtype, x.device, x.shape[1:]) for x in items}) == 1
    return (torch.cat(items), [x.shape[0] for x in items]) if is_alike else (items, None)


def _merge(metric: Metric, name: str, states: list[Any]) -> Any:
    default, reduce = metric._defaults[name], metric._reductions[name]
    if isinstance(default, list):
        pairs = [
            pair
            for orders, items, lengths in states
            for pair in zip(orders, items if lengths is None else items.split(lengths), strict=True)
        ]
        return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]
    states = [state.to(metric.device) for state in states]
    if len(states) == 1:
        return states[0]
    if reduce is dim_zero_cat:
        return dim_zero_cat(states)
    stacked = torch.stack(torch.broadcast_tensors(*states))
    if reduce is dim_zero_sum and default.any():  # Every rank has started from it.
        return stacked.sum(0) - (len(states) - 1) * default.to(stacked.device)
    return reduce(stacked) if reduce else stacked
