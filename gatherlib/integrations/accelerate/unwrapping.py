"""Finds the user's loader behind one that Accelerate has prepared, and how to deal it."""

from functools import partial
from typing import Any

from accelerate import data_loader as theirs
from accelerate.utils import send_to_device
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from gatherlib.errors import ArgumentError
from gatherlib.groups import Group
from gatherlib.integrations.accelerate.source import AcceleratedSource
from gatherlib.loading.loader import Options
from gatherlib.loading.sources.copying import clone_loader
from gatherlib.loading.sources.samplers import slot_of


def unwrap(loader: Any, group: Group, sharded: bool) -> tuple[Any, Options]:
    """Return the loader as it was before it was split, and options that keep the rest as it is.

    Raises ArgumentError if it was split for another number of ranks.
    """
    if not isinstance(loader, (theirs.DataLoaderShard, theirs.DataLoaderDispatcher)):
        return loader, Options()
    base, is_dispatcher = loader.base_dataloader, isinstance(loader, theirs.DataLoaderDispatcher)
    shard, skip = shard_of(loader)
    if shard is not None and shard.num_processes != group.size:
        raise ArgumentError(
            f"Accelerate has split this loader {shard.num_processes} ways, but the group has "
            f"{group.size} ranks. Pass `group=accelerator.torch_device_mesh`."
        )
    original = vars(loader).get("original")
    if original is None:
        original = _rebuilt(base, shard)
        # Without a shard of its own, Accelerate has split a Hugging Face stream by its files.
        sharded |= isinstance(base.dataset, IterableDataset) and shard is None and not is_dispatcher
    splits = getattr(loader if is_dispatcher else shard, "split_batches", False) and group.size > 1
    size = getattr(getattr(original, slot_of(original)), "batch_size", None)
    device = loader.state.device if is_dispatcher else loader.device
    source = partial(
        AcceleratedSource,
        place=placer(device, loader._non_blocking),
        dispatch=is_dispatcher and not sharded and group.size > 1,
        piece_size=max(size // group.size, 1) if splits and size and not sharded else None,
        trusts_first_rank=vars(loader).get("asks_to_dispatch", False),
    )
    return original, Options(sharded=sharded, make_source=source, skip_steps=skip)


def placer(device: Any, non_blocking: bool) -> Any:
    """Return a function that moves a batch to `device`, or None without a device."""
    return device and partial(send_to_device, device=device, non_blocking=non_blocking)


def shard_of(loader: Any) -> tuple[Any, int]:
    """Return the part with which Accelerate splits a loader, and the steps that it skips."""
    base, skip = loader.base_dataloader, loader.skip_batches
    if isinstance(base.dataset, theirs.IterableDatasetShard):
        return base.dataset, skip
    batches = getattr(base, slot_of(base))
    while isinstance(batches, theirs.SkipBatchSampler):
        skip, batches = skip + batches.skip_batches, batches.batch_sampler
    return batches if isinstance(batches, theirs.BatchSamplerShard) else None, skip


def _rebuilt(base: DataLoader[Any], shard: Any) -> DataLoader[Any]:
    if isinstance(shard, theirs.IterableDatasetShard):
        batcher = BatchSampler(base.sampler, shard.batch_size, base.drop_last)
        changes = {
            "dataset": shard.dataset,
            "batch_size": shard.batch_size,
            "batch_sampler": batcher,
        }
    else:
        batches = getattr(base, slot_of(base))
        while isinstance(batches, (theirs.SkipBatchSampler, theirs.BatchSamplerShard)):
            batches = batches.batch_sampler
        changes = {slot_of(base): batches}
    clone = clone_loader(base, **changes)
    clone.__class__ = DataLoader  # Accelerate may have made it a StatefulDataLoader.
    return clone
