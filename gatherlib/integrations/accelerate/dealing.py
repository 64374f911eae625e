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

from gatherlib.errors import GatherError
from gatherlib.groups import Group
from gatherlib.loading import samplers
from gatherlib.loading.accelerated import batching_of, rebuilt
from gatherlib.loading.agreeing import from_first
from gatherlib.loading.options import Options
from gatherlib.loading.randomness import draw_seed
from gatherlib.loading.recutting import Recutter
from gatherlib.loading.source import variant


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
    batching, sampler = batching_of(loader), getattr(_batcher(loader), "sampler", None)
    if config.use_seedable_sampler and isinstance(sampler, RandomSampler):
        seed = torch.initial_seed() if config.data_seed is None else config.data_seed
        sampler = SeedableRandomSampler(
            data_source=sampler.data_source,
            replacement=sampler.replacement,
            num_samples=sampler._num_samples,
            data_seed=from_first([g for g in (group, group.peers) if g], "seeding", seed),
        )
    elif config.even_batches is None or dispatch or getattr(sampler, "generator", True) is not None:
        sampler = None
    elif group.size > 1:  # Accelerate's very order, which comes from a seed drawn now
        sampler = copy.copy(sampler)
        vars(sampler).update(generator=torch.Generator().manual_seed(draw_seed()))
    if sampler is not None:
        slot = samplers.slot_of(loader)
        batching[slot] = copy.copy(batching[slot])
        batching[slot].sampler = sampler
    return rebuilt(loader, loader.dataset, batching)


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
        raise GatherError(
            f"split_batches=True needs a batch size that is a multiple of the {ranks} ranks, "
            f"not {size}."
        )
    finish = partial(_finished, None, device, config.non_blocking)
    if ranks == 1 or not (explicit or split or _splits_by_file(loader, ranks, dispatch)):
        return loader, Options(dispatch=dispatch, finish=finish)
    drop = explicit and bool(getattr(_batcher(loader), "drop_last", False))
    if dispatch:
        cut = partial(slice_fn or slice_tensors, process_index=group.rank, num_processes=ranks)
        recut = Recutter(ranks, size, split, level=explicit, drop=drop, cut=cut, join=concatenate)
        return loader, Options(dispatch=True, recut=recut, finish=finish)
    if not split and _splits_by_file(loader, ranks, dispatch):
        dataset: Any = loader.dataset
        own = variant(loader, dataset=dataset.shard(num_shards=ranks, index=group.rank))
        return own, Options(sharded=True, finish=finish)
    if samplers.is_stream(loader) and size:  # Its samples are recut first, and collated after.
        finish = partial(_finished, loader.collate_fn, device, config.non_blocking)
        recut = Recutter(ranks, size, split, wrap=explicit, drop=drop)
        return variant(loader, collate_fn=list), Options(recut=recut, finish=finish)
    recut = Recutter(ranks, size, split, wrap=bool(config.even_batches), drop=drop)
    return loader, Options(even_steps=config.even_batches is not False, recut=recut, finish=finish)


def _batcher(loader: DataLoader[Any]) -> Any:
    return loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler


def _splits_by_file(loader: DataLoader[Any], ranks: int, dispatch: bool) -> bool:
    datasets: Any = sys.modules.get("datasets")
    dataset: Any = loader.dataset
    is_hugging_face = datasets and isinstance(dataset, datasets.IterableDataset)
    return bool(is_hugging_face and not dispatch and dataset.n_shards >= ranks)


def _finished(collate: Any, device: torch.device | None, non_blocking: bool, batch: Any) -> Any:
    batch = collate(batch) if collate else batch
    return batch if device is None else send_to_device(batch, device, non_blocking=non_blocking)
