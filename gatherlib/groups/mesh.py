"""Splits a DeviceMesh into the ranks that share the data, and those that share a model."""

from collections.abc import Sequence
from math import prod

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from gatherlib.errors import ArgumentError, not_a_member
from gatherlib.groups.base import Group
from gatherlib.groups.torch_group import GlooBeside

DATA_DIMENSIONS = (
    *("dp", "dp_replicate", "dp_shard", "ddp", "fsdp"),
    *("data", "data_parallel", "replicate", "shard"),
)
MODEL_DIMENSIONS = (
    *("tp", "cp", "sp", "pp", "model"),
    *("tensor_parallel", "context_parallel", "sequence_parallel"),
)
Members = dist.ProcessGroup | Group | None
_KNOWN = DATA_DIMENSIONS + MODEL_DIMENSIONS


def split(mesh: DeviceMesh) -> tuple[Members, Members]:
    """This rank's data-parallel group, and its model-parallel one. None is a group of one."""
    if mesh.get_coordinate() is None:
        raise not_a_member()
    names = [name.lower() for name in mesh.mesh_dim_names or ()]
    if unknown := [name for name in names or ["unnamed"] if name not in _KNOWN]:
        raise ArgumentError(
            f"It is not known whether the mesh's dimension {unknown[0]!r} splits the data. Name "
            f"the dimensions with `mesh_dim_names=`: {', '.join(DATA_DIMENSIONS)} split it, and "
            f"{', '.join(MODEL_DIMENSIONS)} do not. To keep your mesh as it is, pass a second one: "
            "`DeviceMesh(mesh.device_type, mesh.mesh, mesh_dim_names=...)`."
        )
    data = [dim for dim, name in enumerate(names) if name in DATA_DIMENSIONS]
    # The peers that a slice leaves out run the same loop, unless they are stages of a pipeline.
    whole = mesh._get_root_mesh()
    peers = [name for name in _model_dimensions(whole) if name != "pp" or name in names]
    if len(peers) < len(_model_dimensions(mesh)):  # A dimension that only the slice has
        whole, peers = mesh, _model_dimensions(mesh)
    dims = [dim for dim, name in enumerate(whole.mesh_dim_names or ()) if name.lower() in peers]
    return _along(mesh, data), _along(whole, dims)


def leaves_out_stages(mesh: DeviceMesh) -> bool:
    """Whether it is a slice of a mesh with a pipeline, whose other stages may never call."""
    return "pp" in set(_model_dimensions(mesh._get_root_mesh())) - set(_model_dimensions(mesh))


def _model_dimensions(mesh: DeviceMesh) -> list[str]:
    names = [name.lower() for name in mesh.mesh_dim_names or ()]
    return [
        name for dim, name in enumerate(names) if name in MODEL_DIMENSIONS and mesh.size(dim) > 1
    ]


def _along(mesh: DeviceMesh, dims: Sequence[int]) -> Members:
    """The ranks whose coordinates differ from this rank's only in `dims`."""
    dims = [dim for dim in dims if mesh.size(dim) > 1]
    if len(dims) < 2:
        return mesh.get_group(dims[0]) if dims else None
    others = [dim for dim in range(mesh.ndim) if dim not in dims]
    slices = mesh.mesh.permute(*others, *dims).reshape(-1, prod(map(mesh.size, dims)))
    backend = dist.get_backend_config(mesh.get_group(dims[0]))
    group: dist.ProcessGroup
    if mesh.size() == dist.get_world_size():
        group, _ = dist.new_subgroups_by_enumeration(slices.tolist(), backend=backend)
    else:  # Only the members are here. torch then needs them to be in equally many groups.
        (ranks,) = [ranks for ranks in slices.tolist() if dist.get_rank() in ranks]
        world = dist.group.WORLD
        if world and world.bound_device_id:  # `new_group` would split the world's communicator.
            return GlooBeside(world, sorted(ranks))
        group = dist.new_group(ranks, backend=backend, use_local_synchronization=True)
    return group
