"""Accelerate's loaders, which run training passes themselves and leave the others to gatherlib."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import accelerate
import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

from gatherlib.groups import as_group
from gatherlib.integrations.accelerate import saved_state
from gatherlib.integrations.accelerate.two_way import TwoWayLoader
from gatherlib.integrations.accelerate.unwrapping import unwrap
from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.resume import position_after
from gatherlib.loading.sources import random_state, samplers
from gatherlib.loading.sources.copying import clone_loader


class ExactLoader(TwoWayLoader):
    """It is mixed into Accelerate's class, and takes over the attributes of one of its loaders."""

    config: Any
    iteration: int
    _position: Mapping[str, Any] | None = None
    """Where the next pass starts, if a state of gatherlib's says so."""
    _has_stock_position = False

    @staticmethod
    def take_over(theirs: Any, original: Any, accelerator: Any, config: Any, mesh: Any) -> Any:
        cls = ExactDispatcher if isinstance(theirs, DataLoaderDispatcher) else ExactShard
        ours = object.__new__(cls)
        vars(ours).update(vars(theirs), original=original, accelerator=accelerator, mesh=mesh)
        vars(ours).update(config=config, asks_to_dispatch=bool(config.dispatch_batches))
        _ = ours.prepared  # Loaders are named by the order in which they are prepared.
        return ours

    @cached_property
    def prepared(self) -> PreparedLoader[Any]:
        group, even = as_group(self.mesh), self.config.even_batches
        original, options = unwrap(self, group, sharded=False)
        can_be_uneven = isinstance(self, DataLoaderShard) and not samplers.is_stream(original)
        options = replace(
            options,
            even_batches=bool(even) and group.size > 1,
            even_steps=not (even is False and can_be_uneven),
            may_start_alone=True,
        )
        return PreparedLoader(original, group, options)

    def __len__(self) -> int:
        """Accelerate's, except within an evaluation, where `drop_last` may leave one step more."""
        loop = self.prepared.log.latest_loop
        is_evaluating = loop and not loop.has_ended and not loop.is_window
        return len(self.prepared) if is_evaluating else self._stock("__len__")()

    def is_dealt_next(self, trains: bool) -> bool:
        is_dealt = super().is_dealt_next(trains)
        if self._position or self._has_stock_position:  # Whoever saved a pass takes it up.
            is_dealt, self._has_stock_position = bool(self._position), False
        return is_dealt

    def stock_batches(self) -> Iterator[Any]:
        return self._stock("__iter__")()  # type: ignore[no-any-return]

    @contextmanager
    def starting_to_deal(self) -> Iterator[PreparedLoader[Any]]:
        prepared, position, self._position = self.prepared, self._position, None
        if position and saved_state.is_of_a_part(position):
            own = clone_loader(self.original, dataset=self._stock("base_dataloader").dataset)
            prepared = PreparedLoader(own, prepared.group, replace(prepared.options, sharded=True))
        self._stock("begin")()
        prepared.set_epoch(self.iteration)
        resuming: Any = nullcontext()
        if self.config.use_stateful_dataloader and not prepared.next_resume:
            is_recut = self.config.even_batches is not None or self.config.split_batches
            resuming = saved_state.resuming(prepared, position, is_recut)
        before = torch.get_rng_state()
        with resuming:
            yield prepared
        # Accelerate's loader draws a seed on every rank, and training must go on as after that.
        is_undrawn = torch.equal(before, torch.get_rng_state())
        if is_undrawn and self._stock("base_dataloader").generator is None:
            random_state.draw_seed()

    def note_dealt(self, has_ended: bool) -> None:
        assert self.dealing and self.dealing.log.latest_pass
        self.end_of_dataloader = self.dealing.log.latest_pass.is_complete
        if has_ended:
            self.iteration += 1
            self._stock("end")()

    def state_dict(self) -> Any:
        """Accelerate's, unless the state of a pass that gatherlib deals is needed to go on."""
        dealing, position, epoch = self.dealing, self._position, self.iteration
        loop = dealing.log.latest_loop if dealing and not position else None
        if dealing and loop and loop.step and not loop.record.is_complete:
            position = position_after(loop.step, dealing.resumable_by)
        elif loop and not loop.was_exhausted:
            epoch += 1
        is_ours = position or (dealing and not samplers.has_fixed_order(self.original))
        if not (is_ours and self.config.use_stateful_dataloader):
            return self._stock("state_dict")()
        return saved_state.save(self.prepared, epoch, position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dealing, self._position, self._has_stock_position = None, None, False
        if state.get("format") == saved_state.FORMAT:
            self.iteration, self._position = saved_state.load(self.prepared, state)
        else:
            self._stock("load_state_dict")(state)
            self._has_stock_position = saved_state.is_within_a_pass(state)

    def _stock(self, name: str) -> Any:
        """Accelerate's own attribute of that name."""
        return vars(self)[name] if name in vars(self) else getattr(super(TwoWayLoader, self), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self),), self.__getstate__()


class ExactShard(ExactLoader, DataLoaderShard):
    """Every rank loads its own batches."""


class ExactDispatcher(ExactLoader, DataLoaderDispatcher):
    """The first rank loads all batches."""


def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    """Accelerate's function, whose loader is still exact if it is used for an evaluation."""
    rest = accelerate.skip_first_batches(dataloader, num_batches)
    if not isinstance(dataloader, ExactLoader):
        return rest
    parts = dataloader.original, dataloader.accelerator, dataloader.config, dataloader.mesh
    ours = ExactLoader.take_over(rest, *parts)
    ours.rest_of = dataloader
    return ours


def _blank(cls: type) -> Any:
    return object.__new__(cls)
