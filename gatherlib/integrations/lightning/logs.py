"""What `self.log` is given in the steps of an evaluation, reduced as one device would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor

Key: TypeAlias = tuple[int | None, str, str]
"""The loader's index, the hook and the name."""

_REDUCTIONS = {torch.sum: "sum", torch.max: "max", torch.min: "min", torch.mean: "mean"}


@dataclass
class Entry:
    options: dict[str, Any]
    is_mean: bool
    order: tuple[int, int]
    value: Tensor
    """Reduced over the batches so far. For a mean, it is the weighted sum."""
    weight: int


class Logs:
    def __init__(self) -> None:
        self.entries: dict[Key, Entry] = {}
        self.metrics: dict[tuple[str, str], tuple[list[int], dict[str, Any]]] = {}
        """For a Metric that was logged, its number among the known ones, and the options."""

    def add(
        self, results: Any, hook: str, name: str, value: Tensor, options: dict[str, Any], place: int
    ) -> None:
        reduce, weight = reduction_of(options), options["batch_size"]
        if weight is None:
            weight = extract_batch_size(results.batch) if reduce == "mean" else 1
        value = value.detach().to(torch.float64 if value.dtype == torch.float64 else torch.float32)
        value = value * weight if reduce == "mean" else value
        key = results.dataloader_idx, hook, name
        if entry := self.entries.get(key):
            combine = {"max": torch.maximum, "min": torch.minimum}.get(reduce, torch.add)
            entry.value, entry.weight = combine(entry.value, value), entry.weight + weight
        else:
            order = place, len(self.entries)
            self.entries[key] = Entry(options, reduce == "mean", order, value, weight)


def reduction_of(options: dict[str, Any]) -> str:
    reduce = options["reduce_fx"]
    return str(_REDUCTIONS.get(reduce, reduce)).lower().replace("avg", "mean")


def without_sync(options: dict[str, Any]) -> dict[str, Any]:
    """With no function for it, `sync_dist` does nothing but keep Lightning from advising it."""
    kept = {name: value for name, value in options.items() if not name.startswith("sync_dist")}
    return kept | {"sync_dist": True}


def replay(
    all_logs: Sequence[Logs],
    results: Any,
    log: Callable[..., None],
    metrics: Sequence[Any],
    device: torch.device,
) -> None:
    """Log each rank's reduced values, in place of what this rank has logged step by step."""
    pairs = [pair for of_rank in all_logs for pair in of_rank.entries.items()]
    sources = {key[:2] for key, _ in pairs}
    for metric in results.values():
        source = metric.meta.dataloader_idx, metric.meta.fx.partition(".")[0]
        if metric.is_tensor and metric.meta.on_epoch and source in sources:
            metric.reset()
    for (_, hook, name), entry in sorted(pairs, key=lambda pair: pair[1].order):
        value = entry.value / entry.weight if entry.is_mean and entry.weight else entry.value
        log(hook, name, value.to(device), **entry.options | {"batch_size": entry.weight})
    # A rank may have had none of the batches at which a Metric is logged.
    for of_rank in all_logs:
        for (hook, name), (numbers, options) in of_rank.metrics.items():
            for number in numbers:
                log(hook, name, metrics[number], **options)
