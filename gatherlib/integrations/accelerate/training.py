"""Tells training from evaluation, and follows the passes that Accelerate's own loaders run.

A pass is judged at its start. If an evaluation is taken for training, that shows when its last
round comes and nothing has been learnt. Its gathers are then made exact, or refused.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from gatherlib.attribution import loops
from gatherlib.errors import GatherError
from gatherlib.groups import Group
from gatherlib.integrations.accelerate.dispatching import Dispatcher
from gatherlib.integrations.accelerate.unwrapping import shard_of
from gatherlib.loading.checks import same_data
from gatherlib.loading.sources import samplers, seeding

TAKEN_FOR_TRAINING = (
    "This pass was taken for training, so it has Accelerate's batches, which repeat or drop "
    "samples. But it has had no backward pass, and its results cannot be made exact. For an "
    "evaluation, put `with torch.no_grad():` around the whole loop."
)


class Activity:
    """What the script has done lately. Like Accelerate's own state, it is one for the process."""

    def __init__(self) -> None:
        self.updates = 0
        """Backward passes and optimizer steps."""
        self.trained_at = 0
        """The time of the latest update or training step. What ended before that is history."""
        self.passes: list[StockPass] = []
        self.split_at = 0
        self.split: tuple[int, int] | None = None
        """If the latest `split_between_processes` padded: this rank's real and all items."""

    def note_update(self, *_: object) -> None:
        self.updates, self.trained_at = self.updates + 1, loops.now()

    def running_pass(self) -> "StockPass | None":
        return next((x for x in reversed(self.passes) if not x.has_ended), None)


ACTIVITY = Activity()
register_optimizer_step_post_hook(ACTIVITY.note_update)


@dataclass(eq=False)
class StockPass:
    """A pass that one of Accelerate's own loaders runs."""

    loader: Any
    updates_before: int = field(default_factory=lambda: ACTIVITY.updates)
    steps: int = 0
    stepped_at: int = 0
    has_ended: bool = False
    was_exhausted: bool = False
    has_inexact_gather: bool = False
    """Whether a gather was let through that is wrong unless a backward pass follows."""

    @property
    def has_trained(self) -> bool:
        return ACTIVITY.updates > self.updates_before

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield `batches`. Raises GatherError at their end if an evaluation was not exact."""
        try:
            for batch in batches:
                self.steps += 1
                self.stepped_at = ACTIVITY.trained_at = loops.now()
                if not ACTIVITY.passes or ACTIVITY.passes[-1] is not self:
                    others = [
                        x
                        for x in ACTIVITY.passes
                        if not x.has_ended and x.loader is not self.loader
                    ]
                    ACTIVITY.passes = [*others, self]
                yield batch
            self.was_exhausted = True
            if self.has_inexact_gather and not self.has_trained:
                raise GatherError(TAKEN_FOR_TRAINING)
        finally:
            self.has_ended = True

    def last_round(self) -> tuple[int, int] | None:
        """Return the real and all samples of the last round. None if they cannot be known."""
        if isinstance(self.loader, DataLoaderDispatcher):
            return self._last_dispatched_round()
        shard: Any = shard_of(self.loader)[0] if hasattr(self.loader, "base_dataloader") else None
        batcher = getattr(shard, "batch_sampler", None)
        if type(batcher) is not BatchSampler or not isinstance(batcher.sampler, _PLAIN_SAMPLERS):
            return None
        samples, full = len(batcher.sampler), self.loader.total_batch_size
        samples -= samples % batcher.batch_size * batcher.drop_last
        is_lost = samples % full and (batcher.drop_last or not shard.even_batches)
        return None if is_lost else (samples % full or full, full)

    def _last_dispatched_round(self) -> tuple[int, int] | None:
        """It is cut into equal pieces. A short batch before it would have lost rows to that."""
        base, real, ranks = (
            self.loader.base_dataloader,
            self.loader.remainder,
            self.loader.state.num_processes,
        )
        batcher = base.batch_sampler
        if (
            type(batcher) is not BatchSampler
            or batcher.drop_last
            or not self.loader.end_of_dataloader
        ):
            return None
        is_regular = (
            base.num_workers < 2
            if samplers.is_stream(base)
            else isinstance(batcher.sampler, _PLAIN_SAMPLERS)
        )
        return (real, real + -real % ranks) if is_regular else None

    def check_data(self, group: Group) -> None:
        """Raise RankMismatchError unless the ranks hold the same data. Every rank must call."""
        base, where = self.loader.base_dataloader, "checking a pass that was taken for training"
        if samplers.is_stream(base):
            with seeding.seeded(0):
                Dispatcher(base, group, False).check_first_batch()
        elif not isinstance(self.loader, DataLoaderDispatcher):
            same_data.check(group, where, str, base, by_content=True)

    def is_exact(self) -> bool:
        """Whether it is known to yield each sample once."""
        rows = self.last_round()
        return rows is not None and rows[0] == rows[1]


_PLAIN_SAMPLERS = (SequentialSampler, RandomSampler, range, list)


def is_in_training_mode(accelerator: Any) -> bool:
    """Whether gradients are on, and the models that are trained are in training mode."""
    if accelerator is None or not torch.is_grad_enabled():
        return (
            torch.is_grad_enabled()
        )  # An unpickled loader has none. This mistake is the safe one.
    modes = _modes(accelerator)
    combine = all if accelerator._optimizers else any
    return bool(modes) and combine(modes)


def may_train_anyway(accelerator: Any, loader: Any) -> bool:
    """Whether a loader looks like the training set. A script may call `train()` late, or never."""
    if loader.trains_anyway is not None:
        return bool(loader.trains_anyway)
    is_shuffled = hasattr(samplers.sampler_of(loader.original), "generator")
    is_first = any(loader is first for first in accelerator._dataloaders[:1])
    return is_shuffled and bool(accelerator._optimizers) and (is_first or any(_modes(accelerator)))


def _modes(accelerator: Any) -> list[bool]:
    """For each model that an optimizer updates, whether any of those parts is in training mode."""
    groups = [group for optimizer in accelerator._optimizers for group in optimizer.param_groups]
    updated = {id(weight) for group in groups for weight in group["params"]}
    owners = [
        [part for part in model.modules() if any(id(x) in updated for x in part.parameters(False))]
        for model in accelerator._models
    ]
    # DeepSpeed gives its optimizer other tensors than the model's.
    models = list(filter(None, owners)) or [[model] for model in accelerator._models]
    return [any(part.training for part in parts) for parts in models]
