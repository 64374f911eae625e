"""A loader that decides at the start of each pass who runs it: its own library, or gatherlib."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from gatherlib.errors import GatherError
from gatherlib.groups import as_group
from gatherlib.integrations.accelerate import training
from gatherlib.integrations.accelerate.training import ACTIVITY, StockPass
from gatherlib.loading.loader import Options, PreparedLoader
from gatherlib.passes.step import Step

_log = logging.getLogger("gatherlib")


class TwoWayLoader:
    """Training passes come from `stock_batches`. `prepared` deals the others."""

    original: Any
    accelerator: Any = None
    mesh: Any = None
    rest_of: Any = None
    """The loader that this one skips the first batches of."""
    dealing: PreparedLoader[Any] | None = None
    """What deals the latest pass, unless that trains."""
    trains_anyway: bool | None = None
    """Whether the latest pass that began outside training mode, with gradients on, did train."""
    _accumulators_seen = 0

    @cached_property
    def prepared(self) -> PreparedLoader[Any]:
        return PreparedLoader(self.original, as_group(self.mesh), Options())

    @property
    def step(self) -> Step:
        """`PreparedLoader.step`. Raises GatherError in a training pass, which has no record."""
        loop = self.prepared.log.latest_loop
        if self.dealing is None and not (loop and loop.is_window):
            raise GatherError(
                "Only an evaluation has a `step`, and this loader is in none. Put "
                "`with torch.no_grad():` around the whole loop."
            )
        return (self.dealing or self.prepared).step

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self)

    def is_dealt_next(self, trains: bool) -> bool:
        # A new Collector or Mean needs the record of the pass, even in training.
        seen, self._accumulators_seen = self._accumulators_seen, self.prepared.log.accumulators
        is_needed = self._accumulators_seen > seen or self.prepared.log.has_lasting_accumulator
        return not trains or is_needed

    def stock_batches(self) -> Iterator[Any]:
        return iter(self.original)  # type: ignore[no-any-return]

    def starting_to_deal(self) -> AbstractContextManager[PreparedLoader[Any]]:
        """The first batch is taken in this context, from the loader that it gives."""
        return nullcontext(self.prepared)

    def note_dealt(self, has_ended: bool) -> None:
        """It is called after each batch that is dealt, and at the end of the pass."""

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("prepared", "dealing", "accelerator", "rest_of", "_accumulators_seen")
        return {name: value for name, value in vars(self).items() if name not in left_out}


class OtherLoader(TwoWayLoader, IterableDataset[Any]):
    """For a loader that is no DataLoader. Training reads it as it is, as with Accelerate."""

    end_of_dataloader = True  # Any step may be its last.

    def __init__(self, original: Any, accelerator: Any, mesh: Any) -> None:
        self.original, self.accelerator, self.mesh = original, accelerator, mesh
        _ = self.prepared

    def __iter__(self) -> Iterator[Any]:
        return iter(self.original) if get_worker_info() else super().__iter__()

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)


class _Batches(Iterator[Any]):
    """It starts at the first `next`, as a generator does, but it can go on after an error."""

    def __init__(self, loader: TwoWayLoader) -> None:
        self._loader = loader
        self._batches: Iterator[Any] = iter(loader.prepared)  # Now, so that a `zip` is seen
        self._has_started = self._is_dealt = False
        self._updates_before: int | None = None

    def __next__(self) -> Any:
        try:
            batch = next(self._batches) if self._has_started else self._start()
        except StopIteration:
            self._end()
            raise
        if self._is_dealt:
            self._loader.note_dealt(has_ended=False)
        return batch

    def _start(self) -> Any:
        loader, self._has_started = self._loader, True
        trains = training.is_in_training_mode(loader.accelerator)
        if torch.is_grad_enabled() and not trains:
            self._updates_before = ACTIVITY.updates
            trains = training.may_train_anyway(
                loader.accelerator, loader if loader.rest_of is None else loader.rest_of
            )
        self._is_dealt, loader.dealing = loader.is_dealt_next(trains), None
        if not self._is_dealt:
            self._batches = StockPass(loader).follow(loader.stock_batches())
            return next(self._batches)
        with loader.starting_to_deal() as loader.dealing:
            if loader.dealing is not loader.prepared:
                self._batches = iter(loader.dealing)
            return next(self._batches)

    def _end(self) -> None:
        loader = self._loader
        if self._is_dealt:
            loader.note_dealt(has_ended=True)
        if self._updates_before is not None:
            loader.trains_anyway = ACTIVITY.updates > self._updates_before
            if loader.trains_anyway and self._is_dealt:
                _log.warning(
                    "A pass that began outside training mode has trained, on whole batches and not "
                    "on Accelerate's. Call `model.train()` before the loop."
                )
        self._is_dealt, self._updates_before = False, None
