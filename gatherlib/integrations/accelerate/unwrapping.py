"""Finds the user's loader inside one that Accelerate has prepared, for `gatherlib.prepare`."""

from functools import partial
from typing import Any

from accelerate import data_loader as theirs
from torch.utils.data import IterableDataset

from gatherlib.errors import ArgumentError
from gatherlib.groups import Group
from gatherlib.integrations.accelerate.config import finished, plain_clone
from gatherlib.integrations.accelerate.recutting import Recutter
from gatherlib.integrations.accelerate.source import AcceleratedSource
from gatherlib.loading.loader import Options
from gatherlib.loading.sources.samplers import slot_of


def unwrap(loader: Any, group: Group) -> tuple[Any, Options]:
    """Return the loader as it was before it was split, and options that keep the rest as it is."""
    if not isinstance(loader, (theirs.DataLoaderShard, theirs.DataLoaderDispatcher)):
        return loader, Options()
    base, skip = loader.base_dataloader, loader.skip_batches
    is_dispatcher = isinstance(loader, theirs.DataLoaderDispatcher)
    device = loader.state.device if is_dispatcher else loader.device
    dataset, slot, sharded, shard = base.dataset, slot_of(base), False, None
    batches = getattr(base, slot)
    if isinstance(dataset, theirs.IterableDatasetShard):
        shard, dataset = dataset, dataset.dataset
    elif isinstance(dataset, IterableDataset):
        sharded = not is_dispatcher  # Accelerate has split a Hugging Face stream by its files.
    else:
        while isinstance(batches, theirs.SkipBatchSampler) and not is_dispatcher:
            skip += batches.skip_batches
            batches = batches.batch_sampler
        if isinstance(batches, theirs.BatchSamplerShard):
            shard, batches = batches, batches.batch_sampler
    if shard is not None and shard.num_processes != group.size:
        raise ArgumentError(
            f"Accelerate has split this loader {shard.num_processes} ways, but the group has "
            f"{group.size} ranks. Pass `group=accelerator.torch_device_mesh`."
        )
    recut = None
    if isinstance(shard, theirs.BatchSamplerShard) and shard.split_batches:
        recut = Recutter(group.size, shard.batch_size, split=True)
    finish = partial(finished, None, device, loader._non_blocking)
    source = partial(AcceleratedSource, dispatch=is_dispatcher, recut=recut, finish=finish)
    options = Options(sharded=sharded, make_source=source, skip_steps=skip)
    return plain_clone(base, dataset=dataset, **{slot: batches}), options
