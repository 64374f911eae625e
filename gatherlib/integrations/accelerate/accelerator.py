"""Accelerate's `Accelerator`, with its loaders and gathers replaced."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import accelerate
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import gatherlib
from gatherlib.attribution.loops import LOOPS, Loop
from gatherlib.groups import Group, as_group
from gatherlib.integrations import micro_batch
from gatherlib.integrations.accelerate import metrics
from gatherlib.integrations.accelerate.config import dispatches
from gatherlib.integrations.accelerate.loader import (
    ExactDispatcher,
    ExactLoader,
    ExactShard,
    skip_first_batches,
)


@dataclass
class DataLoaderConfiguration(accelerate.DataLoaderConfiguration):
    """Accelerate's, except that `even_batches` is None by default, which deals whole batches."""

    even_batches: bool | None = None


class Accelerator(accelerate.Accelerator):
    """Takes the arguments of `accelerate.Accelerator`."""

    dataloader_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not any(self.dataloader_config is given for given in (*args, *kwargs.values())):
            self.dataloader_config = DataLoaderConfiguration(split_batches=self.split_batches)
        self._repeated_losses = metrics.RepeatedLosses()
        self._tensor_parallel_mesh: Any = None
        ranks = as_group(None).size
        if ranks != self.num_processes:
            raise gatherlib.GatherError(
                f"The job has {ranks} ranks, but Accelerate sees {self.num_processes}, so each "
                "would work alone. Without GPUs, pass `cpu=True` or set ACCELERATE_USE_CPU=true."
            )

    # Trainer and editors read the signature.
    __init__.__wrapped__ = accelerate.Accelerator.__init__  # type: ignore[attr-defined]

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        if not isinstance(data_loader, ExactLoader):
            if getattr(data_loader, "_is_accelerate_prepared", False):
                raise gatherlib.GatherError(
                    "Accelerate's own Accelerator has prepared this loader. Pass the original."
                )
            places = self.device_placement if device_placement is None else device_placement
            device, config = self.device if places else None, self.dataloader_config
            cls = ExactDispatcher if dispatches(data_loader, config, device) else ExactShard
            data_loader = cls(data_loader, config, self._mesh(), device, slice_fn_for_dispatch)
        if data_loader not in self._dataloaders:
            self._dataloaders.append(data_loader)
        return data_loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return skip_first_batches(dataloader, num_batches)

    def gather(self, tensor: Any) -> Any:
        """Every rank's rows, fillers included. Ranks may have different numbers of rows."""
        if self.num_processes == 1:
            return tensor
        if loop := LOOPS.candidates()[0]:
            loop.record.check_lockstep()
        return gatherlib.gather(metrics.with_lists_as_fields(tensor), group=self._group())

    def gather_for_metrics(
        self, input_data: Any, use_gather_object: bool = False, **options: Any
    ) -> Any:
        """`gatherlib.gather_for_metrics`, and its options. Outside a loop, every rank's value."""
        loop = LOOPS.candidates()[0]
        self._check_loop(loop)
        data = (metrics.as_objects if use_gather_object else metrics.with_lists_as_fields)(
            input_data
        )
        if "loader" in options or "step" in options:
            pass
        elif loop:
            data = self._repeated_losses.trim(data, loop, self._batch_size_per_rank)
        elif metrics.is_of_no_loader(data, self._group()):
            return gatherlib.gather(data, group=self._group(), **options)
        return gatherlib.gather_for_metrics(data, **options)

    @contextmanager
    def join_uneven_inputs(
        self, joinables: Any, even_batches: bool | None = None
    ) -> Iterator[None]:
        config = self.dataloader_config
        overridden = [] if even_batches is None else self._dataloaders
        before = [(loader, loader.config.even_batches) for loader in overridden]
        # By default steps are even, so there is nothing to join.
        is_even = config.even_batches is not False if even_batches is None else even_batches
        self.dataloader_config = replace(config, even_batches=is_even)
        try:
            for loader in overridden:
                loader.reconfigure(even_batches)
            with super().join_uneven_inputs(joinables):
                self.dataloader_config = config
                yield
        finally:
            self.dataloader_config = config
            for loader, setting in before:
                loader.reconfigure(setting)

    def _prepare_deepspeed(self, *args: Any) -> Any:
        plugin = self.deepspeed_plugin
        loaders = [arg for arg in args if isinstance(arg, DataLoader)]
        if plugin.is_auto(micro_batch.KEY) and any(x.batch_size is None for x in loaders):
            choose = min if plugin.is_train_batch_min else max
            size = choose(map(micro_batch.micro_batch_size, loaders))
            ways = self.num_processes if self.split_batches else 1
            plugin.deepspeed_config[micro_batch.KEY] = size // ways
        return super()._prepare_deepspeed(*args)

    def _mesh(self) -> Any:
        mesh = self._prepare_device_mesh()
        if mesh is None or mesh.size() == self.num_processes:
            return mesh
        # For DeepSpeed's tensor parallelism, Accelerate's mesh covers only one replica.
        if self._tensor_parallel_mesh is None:
            shape = (self.num_processes // mesh.size(), mesh.size())
            self._tensor_parallel_mesh = init_device_mesh(
                mesh.device_type, shape, mesh_dim_names=("dp", "tp")
            )
        return self._tensor_parallel_mesh

    def _group(self) -> Group:
        return as_group(self._mesh())

    def _batch_size_per_rank(self) -> int | None:
        loader = self.gradient_state.active_dataloader
        total = loader.total_batch_size if isinstance(loader, ExactLoader) else None
        return total and total // loader.prepared.group.size

    def _check_loop(self, loop: Loop | None) -> None:
        config = self.parallelism_config
        if config and config.sp_enabled:
            raise gatherlib.GatherError(
                "DeepSpeed's sequence parallelism exchanges batches between ranks, so their "
                "padding cannot be told. Use `accelerator.gather`."
            )
        if loop is None and self.gradient_state.in_dataloader:
            raise gatherlib.GatherError(
                "This loop reads a loader that Accelerate's own code has prepared, so its padding "
                "is not known. Prepare it with this Accelerator."
            )
