"""A prepared loader that Accelerate takes for one of its own."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import accelerate
import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.state import GradientState
from torch.utils.data import DataLoader

from gatherlib.errors import GatherError
from gatherlib.groups import as_group
from gatherlib.integrations.accelerate.config import batch_size_of, plan, with_accelerates_sampler
from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.resume import Resume, from_position, position_after
from gatherlib.loading.sources import random_state, samplers


class ExactLoader:
    """Adds what Accelerate's loaders do around a pass: the epoch, accumulation's flags, state."""

    def __init__(
        self,
        loader: DataLoader[Any],
        config: Any,
        mesh: Any,
        device: torch.device | None,
        slice_fn: Any,
    ) -> None:
        self.base_dataloader, self.config = loader, copy.copy(config)
        self.torch_device_mesh, self.device, self._slice_fn = mesh, device, slice_fn
        self.use_stateful_dataloader = config.use_stateful_dataloader
        self.gradient_state = GradientState()
        self.iteration, self.skip_batches, self.end_of_dataloader = 0, 0, False
        self._position: Mapping[str, Any] | None = None
        dispatch = isinstance(self, DataLoaderDispatcher)
        self._plain = with_accelerates_sampler(loader, config, as_group(mesh), dispatch)
        _ = self.prepared  # A bad configuration should show now.

    @cached_property
    def prepared(self) -> PreparedLoader[Any]:
        group = as_group(self.torch_device_mesh)
        loader, options = plan(self._plain, self.config, group, self.device, self._slice_fn)
        return PreparedLoader(loader, group, replace(options, skip_steps=self.skip_batches))

    def reconfigure(self, even_batches: bool | None) -> None:
        self.config = replace(self.config, even_batches=even_batches)
        del self.prepared

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(iter(self.prepared))

    def _iterate(self, batches: Any) -> Iterator[Any]:
        prepared, saved, self._position = self.prepared, self._position, None
        self.set_epoch(self.iteration)
        if self.use_stateful_dataloader and not prepared.next_resume:
            prepared.next_resume = (
                from_position(saved, prepared.resumable_by) if saved else Resume()
            )
        self.end_of_dataloader = False
        self.gradient_state._add_dataloader(self)
        try:
            with closing(batches):
                for batch in batches:
                    self.end_of_dataloader = prepared.step.origin.is_complete
                    yield batch
            self.iteration += 1
        finally:
            self.gradient_state._remove_dataloader(self)

    def __len__(self) -> int:
        return len(self.prepared)

    def set_epoch(self, epoch: int) -> None:
        self.iteration = epoch
        self.prepared.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest batch. Unless the data is sharded, any rank's will do."""
        if not self.use_stateful_dataloader:
            raise GatherError("`state_dict` needs `use_stateful_dataloader=True`.")
        loop, within, epoch = self.prepared.log.latest_loop, self._position, self.iteration
        if loop and loop.step and not within:
            if not self.end_of_dataloader:
                within = position_after(loop.step, self.prepared.resumable_by)
            elif not loop.has_ended:
                epoch += 1
        generators = random_state.to_text(random_state.states_of(self._own_generators()))
        return {"format": 1, "epoch": epoch, "position": within, "generators": generators}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") != 1:
            raise GatherError(
                "This loader state is not of this version of gatherlib's Accelerator. Load it with "
                "the class that saved it, or remove it and use `skip_first_batches`."
            )
        random_state.set_states(self._own_generators(), random_state.from_text(state["generators"]))
        self.iteration, self._position = state["epoch"], state["position"]
        self.prepared.log.latest_loop = None

    def _own_generators(self) -> list[random_state.Rng]:
        return samplers.generators_of(self.prepared.original)[random_state.GLOBAL_RNGS :]

    @property
    def step(self) -> Any:
        return self.prepared.step

    @property
    def remainder(self) -> int:
        """As in Accelerate: 0 if the last round is full, -1 if that is not known."""
        rows, full = self.prepared.remainder, self.total_batch_size
        return -1 if rows is None else rows % full if full else rows

    @property
    def total_batch_size(self) -> int | None:
        size = batch_size_of(self.base_dataloader)
        return (
            size if size is None or self.config.split_batches else size * self.prepared.group.size
        )

    # Accelerate's own `skip_first_batches` reads one of these, to build a loader that would give
    # every rank all of the data.
    @property
    def rng_types(self) -> Any:
        raise GatherError(
            "Accelerate's function `skip_first_batches` cannot copy this loader. Call "
            "`accelerator.skip_first_batches`, or import it from gatherlib.integrations.accelerate."
        )

    _drop_last = rng_types

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "prepared"}
        return _blank, (type(self),), state


class ExactShard(ExactLoader, DataLoaderShard):
    """Every rank loads its own batches."""


class ExactDispatcher(ExactLoader, DataLoaderDispatcher):
    """The first rank loads all batches."""


def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    """A loader that gives the rest of the current epoch after `num_batches` steps."""
    if not isinstance(dataloader, ExactLoader):
        return accelerate.skip_first_batches(dataloader, num_batches)
    rest = copy.copy(dataloader)
    rest.skip_batches += num_batches
    return rest


def _blank(cls: type) -> Any:
    return object.__new__(cls)
