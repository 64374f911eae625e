"""Translates Accelerate's loader configuration into gatherlib's options."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import concatenate, send_to_device, slice_tensors
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from gatherlib.errors import ArgumentError
from gatherlib.exchange.engine import from_first
from gatherlib.groups import Group
from gatherlib.integrations.accelerate.recutting import Recutter
from gatherlib.integrations.accelerate.source import AcceleratedSource
from gatherlib.loading.loader import Options
from gatherlib.loading.sources import samplers
from gatherlib.loading.sources.copying import clone_loader
from gatherlib.loading.sources.random_state import draw_seed


def plain_clone(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """Accelerate reads a subclass as a plain DataLoader."""
    clone = clone_loader(loader, **changes)
    clone.__class__ = DataLoader
    return clone


def dispatches(loader: DataLoader[Any], config: Any, device: torch.device | None) -> bool:
    if config.dispatch_batches is None:
        return device is not None and samplers.is_stream(loader)
    return bool(config.dispatch_batches)


def batch_size_of(loader: DataLoader[Any]) -> int | None:
    return getattr(_batcher(loader), "batch_size", None)


def with_accelerates_sampler(
    loader: DataLoader[Any], config: Any, group: Group, dispatch: bool
) -> DataLoader[Any]:
    """A plain copy of `loader` that shuffles as the configuration asks."""
    sampler = getattr(_batcher(loader), "sampler", None)
    if config.use_seedable_sampler and isinstance(sampler, RandomSampler):
        seed = torch.initial_seed() if config.data_seed is None else config.data_seed
        sampler = SeedableRandomSampler(
            data_source=sampler.data_source,
            replacement=sampler.replacement,
            num_samples=sampler._num_samples,
            data_seed=from_first([g for g in (group, group.peers) if g], "seeding", lambda: seed),
        )
    elif config.even_batches is None or dispatch or getattr(sampler, "generator", True) is not None:
        sampler = None
    elif group.size > 1:  # Accelerate's very order, which comes from a seed drawn now
        sampler = copy.copy(sampler)
        vars(sampler).update(generator=torch.Generator().manual_seed(draw_seed()))
    if sampler is None:
        return plain_clone(loader)
    slot = samplers.slot_of(loader)
    batcher = copy.copy(getattr(loader, slot))
    batcher.sampler = sampler
    return plain_clone(loader, **{slot: batcher})


def plan(
    loader: DataLoader[Any],
    config: Any,
    group: Group,
    device: torch.device | None,
    slice_fn: Callable[..., Any] | None,
) -> tuple[DataLoader[Any], Options]:
    """The loader to deal, and how. With `even_batches` left out, batches stay whole."""
    ranks, size, split = group.size, batch_size_of(loader), config.split_batches
    dispatch, explicit = dispatches(loader, config, device), config.even_batches is not None
    if split and (size is None or size % ranks):
        raise ArgumentError(
            f"split_batches=True needs a batch size that is a multiple of the {ranks} ranks, "
            f"not {size}."
        )

    def options(recut: Recutter | None = None, collate: Any = None, **others: Any) -> Options:
        finish = partial(finished, collate, device, config.non_blocking)
        source = partial(AcceleratedSource, dispatch=dispatch, recut=recut, finish=finish)
        return Options(make_source=source, **others)

    if ranks == 1 or not (explicit or split or _splits_by_file(loader, ranks, dispatch)):
        return loader, options()
    drop = explicit and bool(getattr(_batcher(loader), "drop_last", False))
    if dispatch:
        cut = partial(slice_fn or slice_tensors, process_index=group.rank, num_processes=ranks)
        return loader, options(
            Recutter(ranks, size, split, False, explicit, drop, cut, concatenate)
        )
    if not split and _splits_by_file(loader, ranks, dispatch):
        dataset: Any = loader.dataset
        own = clone_loader(loader, dataset=dataset.shard(num_shards=ranks, index=group.rank))
        return own, options(sharded=True)
    if samplers.is_stream(loader) and size:  # Its samples are recut first, and collated after.
        recut = Recutter(ranks, size, split, wrap=explicit, drop=drop)
        return clone_loader(loader, collate_fn=list), options(recut, loader.collate_fn)
    recut = Recutter(ranks, size, split, wrap=bool(config.even_batches), drop=drop)
    return loader, options(recut, even_steps=config.even_batches is not False)


def _batcher(loader: DataLoader[Any]) -> Any:
    return loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler


def _splits_by_file(loader: DataLoader[Any], ranks: int, dispatch: bool) -> bool:
    datasets: Any = sys.modules.get("datasets")
    dataset: Any = loader.dataset
    is_hugging_face = datasets and isinstance(dataset, datasets.IterableDataset)
    return bool(is_hugging_face and not dispatch and dataset.n_shards >= ranks)


def finished(collate: Any, device: torch.device | None, non_blocking: bool, batch: Any) -> Any:
    batch = collate(batch) if collate else batch
    return batch if device is None else send_to_device(batch, device, non_blocking=non_blocking)
