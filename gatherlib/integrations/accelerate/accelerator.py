"""Accelerate's `Accelerator`, whose loaders and gathers are exact in evaluation."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import accelerate
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

import gatherlib
from gatherlib.attribution import loops
from gatherlib.groups import as_group
from gatherlib.integrations import micro_batch
from gatherlib.integrations.accelerate.gathers import Gathers
from gatherlib.integrations.accelerate.loader import ExactLoader, skip_first_batches
from gatherlib.integrations.accelerate.source import AcceleratedSource
from gatherlib.integrations.accelerate.training import ACTIVITY
from gatherlib.integrations.accelerate.two_way import OtherLoader, TwoWayLoader
from gatherlib.integrations.accelerate.unwrapping import placer
from gatherlib.integrations.patching import replaced


@dataclass
class DataLoaderConfiguration(accelerate.DataLoaderConfiguration):
    """Accelerate's. With `even_batches` left out, only training pads its batches."""

    even_batches: bool | None = None


class Accelerator(accelerate.Accelerator):
    """Takes the arguments of `accelerate.Accelerator`."""

    dataloader_config: Any
    _whole_mesh: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not any(self.dataloader_config is given for given in (*args, *kwargs.values())):
            self.dataloader_config = DataLoaderConfiguration(split_batches=self.split_batches)
        ranks = as_group(None).size
        if ranks != self.num_processes:
            raise gatherlib.GatherError(
                f"The job has {ranks} ranks, but Accelerate sees {self.num_processes}, so each "
                "would work alone. Without GPUs, pass `cpu=True` or set ACCELERATE_USE_CPU=true."
            )

    # Trainer and editors read the signature.
    __init__.__wrapped__ = accelerate.Accelerator.__init__  # type: ignore[attr-defined]

    @property
    def even_batches(self) -> bool:
        return self.dataloader_config.even_batches is not False

    @even_batches.setter
    def even_batches(self, value: bool) -> None:
        self.dataloader_config.even_batches = value

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Accelerate's. It also takes loaders that are no DataLoader, such as gatherlib's."""
        prepared = super().prepare(*args, **kwargs)
        if len(args) == 1:
            return self._prepare_other(prepared)
        return tuple(map(self._prepare_other, prepared))

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        # In one process, Accelerate fails on a BatchSampler that is given as the sampler.
        is_unusual = self.num_processes == 1 and isinstance(data_loader.sampler, BatchSampler)
        given = DataLoader(data_loader.dataset) if is_unusual else data_loader
        theirs = super().prepare_data_loader(given, *args, **kwargs)
        if is_unusual:
            theirs.base_dataloader = data_loader
        config = copy.copy(self.dataloader_config)
        ours = ExactLoader.take_over(theirs, data_loader, self, config, self._mesh)
        self._dataloaders[-1] = ours
        return ours

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return skip_first_batches(dataloader, num_batches)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        ACTIVITY.note_update()
        return super().backward(*args, **kwargs)

    def gather(self, tensor: Any) -> Any:
        """Accelerate's in training. Elsewhere it is `gather_for_metrics`, and drops the padding."""
        if self.num_processes == 1:
            return super().gather(tensor)
        return self._gathers.gather(tensor, False, partial(super().gather, tensor), False, {})

    def gather_for_metrics(
        self, input_data: Any, use_gather_object: bool = False, **options: Any
    ) -> Any:
        """Accelerate's in training. In an evaluation it is gatherlib's, with its options."""

        def stock() -> Any:
            return accelerate.Accelerator.gather_for_metrics(
                _Stock(self), input_data, use_gather_object
            )

        return self._gathers.gather(input_data, use_gather_object, stock, True, options)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Accelerate's in training. In an evaluation, a filler is left out."""
        stock = partial(super().reduce, tensor, reduction, scale)
        is_local = self.num_processes == 1 or reduction == "none"
        return stock() if is_local else self._gathers.reduce(tensor, reduction, stock)

    def pad_across_processes(self, tensor: Any, dim: int = 0, *args: Any, **kwargs: Any) -> Any:
        """Accelerate's. In an evaluation it adds no rows, which would pass for samples."""
        if dim == 0 and self._gathers.innermost()[0]:
            return tensor
        return super().pad_across_processes(tensor, dim, *args, **kwargs)

    def check_trigger(self) -> Any:
        with replaced(self, reduce=super().reduce):  # Its flag is no total.
            return super().check_trigger()

    @contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """Accelerate's. A gather of one row for each item leaves out the padding."""
        items = len(next(iter(inputs.values())) if isinstance(inputs, dict) else inputs)
        each, extra = divmod(items, self.num_processes)
        own = each + (self.process_index < extra)
        ACTIVITY.split_at = loops.now()
        ACTIVITY.split = (own, each + 1) if apply_padding and extra else None
        with super().split_between_processes(inputs, apply_padding) as part:
            yield part

    def _prepare_other(self, value: Any) -> Any:
        if isinstance(value, gatherlib.PreparedLoader):
            place = placer(self.device if self.device_placement else None, self.non_blocking)
            options = replace(value.options, make_source=partial(AcceleratedSource, place=place))
            return gatherlib.PreparedLoader(value.original, value.group, options)
        is_loader = isinstance(value, IterableDataset) or "loader" in type(value).__name__.lower()
        is_known = isinstance(value, (DataLoader, TwoWayLoader, Mapping))
        if is_loader and isinstance(value, Iterable) and not is_known and self.num_processes > 1:
            return OtherLoader(value, self, self._mesh)
        return value

    def _prepare_deepspeed(self, *args: Any) -> Any:
        plugin = self.deepspeed_plugin
        loaders = [arg for arg in args if isinstance(arg, DataLoader)]
        if plugin.is_auto(micro_batch.KEY) and any(x.batch_size is None for x in loaders):
            choose = min if plugin.is_train_batch_min else max
            size = choose(map(micro_batch.micro_batch_size, loaders))
            ways = self.num_processes if self.split_batches else 1
            plugin.deepspeed_config[micro_batch.KEY] = size // ways
        return super()._prepare_deepspeed(*args)

    @property
    def _mesh(self) -> Any:
        mesh = self._prepare_device_mesh()  # DeepSpeed's comes into being as the model is prepared.
        if mesh is None or mesh.size() == self.num_processes:
            return mesh
        # For DeepSpeed's tensor parallelism, Accelerate's mesh covers only one replica.
        if self._whole_mesh is None:
            shape = (self.num_processes // mesh.size(), mesh.size())
            self._whole_mesh = init_device_mesh(
                mesh.device_type, shape, mesh_dim_names=("dp", "tp")
            )
        return self._whole_mesh

    @cached_property
    def _gathers(self) -> Gathers:
        return Gathers(self, lambda: as_group(self._mesh))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_gathers"}


class _Stock:
    """What Accelerate's `gather_for_metrics` needs of an accelerator, with its own `gather`."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.gradient_state = accelerator.gradient_state
        self.gather = partial(accelerate.Accelerator.gather, accelerator)
