"""`deepspeed.initialize` for any DataLoader, also one with a batch sampler and no batch size."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import deepspeed
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import gatherlib
from gatherlib.groups import GroupLike
from gatherlib.integrations.micro_batch import KEY, micro_batch_size

__all__ = ["fill_config", "initialize"]

_BATCH_KEYS = (KEY, "train_batch_size", "gradient_accumulation_steps")


def fill_config(config: Mapping[str, Any] | str | Path, loader: Any) -> dict[str, Any]:
    """A copy of `config`, or of that JSON file, with no batch setting left on "auto".

    The micro batch size comes from `loader`, and DeepSpeed derives the rest. Every rank must call.
    """
    given = config if isinstance(config, Mapping) else json.loads(Path(config).read_bytes())
    filled = {k: v for k, v in given.items() if not (k in _BATCH_KEYS and v == "auto")}
    if given.get(KEY) == "auto" or not filled.keys() & {KEY, "train_batch_size"}:
        filled[KEY] = micro_batch_size(loader)
    return filled


def initialize(
    args: Any = None,
    model: Any = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    *,
    config: Any = None,
    group: GroupLike = None,
    even_batches: bool = False,
    **arguments: Any,
) -> tuple[Any, Any, Any, Any]:
    """Call `deepspeed.initialize`. Return its engine, optimizer, a prepared loader and scheduler.

    `training_data` is a DataLoader, or a data set as for DeepSpeed. `group` and `even_batches`
    go to `gatherlib.prepare`.
    """
    gatherlib.init()
    config = arguments.pop("config_params", None) if config is None else config
    is_loader = isinstance(training_data, (DataLoader, gatherlib.PreparedLoader))
    if is_loader and config is None and getattr(args, "deepspeed_config", None):
        args = copy.copy(args)
        config, args.deepspeed_config = args.deepspeed_config, None
    if is_loader and config is not None:
        config = fill_config(config, training_data)
    engine, optimizer, _, scheduler = deepspeed.initialize(
        args, model, optimizer, model_parameters, config=config, **arguments
    )
    if training_data is None:
        return engine, optimizer, None, scheduler
    if group is None and not isinstance(training_data, gatherlib.PreparedLoader):
        group = _data_parallel_ranks(engine)
    loader = training_data if is_loader else _loader_over(training_data, engine)
    prepared = gatherlib.prepare(loader, group=group, even_batches=even_batches)
    return engine, optimizer, prepared, scheduler


def _data_parallel_ranks(engine: Any) -> GroupLike:
    mesh: GroupLike = engine.mesh_device
    if mesh is None and (engine.dp_world_size != dist.get_world_size() or engine.autotp_size() > 1):
        raise gatherlib.ArgumentError(
            "The engine is model-parallel, so some ranks must get the same batches. Pass a "
            "DeviceMesh of its layout as `group=`."
        )
    return mesh


def _loader_over(dataset: Any, engine: Any) -> DataLoader[Any]:
    """The loader that DeepSpeed would make in one process."""
    return DataLoader(
        dataset,
        engine.train_micro_batch_size_per_gpu(),
        sampler=None if isinstance(dataset, IterableDataset) else DistributedSampler(dataset, 1, 0),
        collate_fn=engine.collate_fn,
        drop_last=engine.dataloader_drop_last(),
    )
