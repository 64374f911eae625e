"""Finds the user's loader inside one that Accelerate has prepared, without importing Accelerate."""

import sys
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from gatherlib.errors import GatherError
from gatherlib.groups import Group
from gatherlib.loading.options import Options
from gatherlib.loading.recutting import Recutter
from gatherlib.loading.samplers import slot_of

_SETTINGS = [
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
]


def undo_accelerate(loader: Any, group: Group) -> tuple[DataLoader[Any], Options] | None:
    """The loader as it was before it was split, and the options that keep the rest as it is."""
    theirs: Any = sys.modules.get("accelerate.data_loader")
    if not (theirs and isinstance(loader, (theirs.DataLoaderShard, theirs.DataLoaderDispatcher))):
        return None
    base, skip = loader.base_dataloader, loader.skip_batches
    is_dispatcher = isinstance(loader, theirs.DataLoaderDispatcher)
    device = loader.state.device if is_dispatcher else loader.device
    dataset, batching, sharded, shard = base.dataset, batching_of(base), False, None
    if isinstance(dataset, theirs.IterableDatasetShard):
        shard, dataset = dataset, dataset.dataset
    elif isinstance(dataset, IterableDataset):
        sharded = not is_dispatcher  # Accelerate has split a Hugging Face stream by its files.
    else:
        slot = slot_of(base)
        while isinstance(batching[slot], theirs.SkipBatchSampler) and not is_dispatcher:
            skip += batching[slot].skip_batches
            batching[slot] = batching[slot].batch_sampler
        if isinstance(batching[slot], theirs.BatchSamplerShard):
            shard, batching[slot] = batching[slot], batching[slot].batch_sampler
    if shard is not None and shard.num_processes != group.size:
        raise GatherError(
            f"Accelerate has split this loader {shard.num_processes} ways, but the group has "
            f"{group.size} ranks. Pass `group=accelerator.torch_device_mesh`."
        )
    recut = None
    if isinstance(shard, theirs.BatchSamplerShard) and shard.split_batches:
        recut = Recutter(group.size, shard.batch_size, split=True)
    move = partial(theirs.send_to_device, device=device, non_blocking=loader._non_blocking)
    options = Options(
        sharded=sharded,
        dispatch=is_dispatcher,
        recut=recut,
        finish=None if device is None else move,
        skip_steps=skip,
    )
    return rebuilt(base, dataset, batching), options


def batching_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments that decide a loader's batches."""
    if isinstance(loader.dataset, IterableDataset):
        return {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if loader.batch_sampler is None:
        return {"batch_size": None, "sampler": loader.sampler}
    return {"batch_sampler": loader.batch_sampler}


def rebuilt(loader: DataLoader[Any], dataset: Any, batching: dict[str, Any]) -> DataLoader[Any]:
    """A plain DataLoader with the other settings of `loader`, which is how Accelerate reads it."""
    return DataLoader(dataset, **batching, **{name: getattr(loader, name) for name in _SETTINGS})
