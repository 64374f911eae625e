"""Finds the group that a launcher, or the user, has set up."""

import copy
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeAlias, Union
from weakref import WeakKeyDictionary, finalize

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from gatherlib import settings
from gatherlib.errors import ArgumentError, GatherError, not_a_member
from gatherlib.groups import devices, joining, mesh
from gatherlib.groups.base import Group, SingleProcess
from gatherlib.groups.launchers import Launch, current_launch, local_rank_or, meeting_point
from gatherlib.groups.torch_group import TorchGroup

if TYPE_CHECKING:
    from mpi4py import MPI

GroupLike: TypeAlias = Union[Group, dist.ProcessGroup, DeviceMesh, "MPI.Comm", None]

_SINGLE_PROCESS = SingleProcess()

# One Group for each: a Group remembers things that all of its ranks must share.
_adopted: WeakKeyDictionary[dist.ProcessGroup, Group] = WeakKeyDictionary()
_meshes: dict[int, Group] = {}
_mpi_world: Group | None = None


def init(backend: str | None = None, *, timeout: float | None = None) -> Group:
    """Join the job that a launcher started, or adopt the process group that exists.

    It selects this rank's accelerator, unless the script has chosen one. It is safe to call twice.
    Without a launcher it returns a world of one.

    Args:
        backend: By default Gloo, with the accelerator's own beside it, such as NCCL, if each rank
            has a device to itself. Under `mpiexec` without MASTER_ADDR, MPI itself.
        timeout: Seconds that a new process group waits for its ranks, now and in each operation.

    >>> world = init()
    >>> world.rank, world.size
    (0, 1)
    """
    if backend not in (None, *dist.Backend.backend_list):
        raise ArgumentError(
            f"`backend` must be one such as 'gloo', 'nccl' or 'mpi', not {backend!r}."
        )
    _select_device()
    if backend == "mpi":
        return _join_mpi()
    if not (dist.is_initialized() or _mpi_world) and (launch := current_launch()):
        _join(launch, backend, timeout)
    return _world()


def as_group(group: GroupLike) -> Group:
    """The Group for what a user passed as `group=`."""
    if group is None:
        return _world()
    if isinstance(group, Group):
        return group
    if isinstance(group, dist.ProcessGroup):
        return _adopted.get(group) or _adopt(group)
    if isinstance(group, DeviceMesh):
        return _from_mesh(group)
    if (mpi := sys.modules.get("mpi4py.MPI")) and isinstance(group, mpi.Comm):
        from gatherlib.groups import mpi_group

        return mpi_group.adopt(group)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise not_a_member()
    raise ArgumentError(
        "`group` must be a ProcessGroup, a DeviceMesh, an mpi4py communicator or the result of "
        f"`init()`, not {group!r}."
    )


def _world() -> Group:
    if _mpi_world:
        return _mpi_world
    if dist.is_initialized():
        return _checked(as_group(dist.group.WORLD))
    launch = current_launch()
    return init() if launch and launch.size > 1 else _SINGLE_PROCESS


def _checked(world: Group) -> Group:
    if world.size == 1 and (launch := current_launch(is_strict=False)) and launch.size > 1:
        raise GatherError(
            f"The launcher says that the job has {launch.size} ranks ({launch.size_variable}), but "
            f"the {world.backend} group has 1, so each process would work alone. Call "
            "`gatherlib.init()` before anything else sets up a group. For MPI, use the `mpiexec` "
            "of the library that mpi4py is built on."
        )
    return world


def _join(launch: Launch, backend: str | None, timeout: float | None) -> None:
    place = meeting_point(launch)
    if launch.launcher == "MPI" and launch.size > 1 and backend is None and place is None:
        _join_mpi()
    elif place:
        joining.join(launch, place, backend, timeout)
    elif launch.size > 1:
        raise GatherError(
            f"The launcher's variables are incomplete: {launch.size_variable} says {launch.size} "
            "ranks, but MASTER_ADDR does not say where they meet. Set it, or under Slurm start "
            f"the script with `srun`. To run one process, unset {launch.size_variable}."
        )


def _join_mpi() -> Group:
    global _mpi_world
    if find_spec("mpi4py") is None:
        raise GatherError(
            "This job needs mpi4py: install gatherlib's `mpi` extra. Or set MASTER_ADDR and "
            "MASTER_PORT, to gather over torch.distributed."
        )
    from mpi4py import MPI

    if _mpi_world is None:
        world = _checked(as_group(MPI.COMM_WORLD))
        world.all_gather(bytearray(b"\1"), settings.timeout())  # From here on, an exit is noticed.
        _mpi_world = world
    return _mpi_world


def _select_device() -> None:
    """A process group may exist where the launcher's variables are few, as under Lightning."""
    if dist.is_initialized() and (bound := getattr(dist.group.WORLD, "bound_device_id", None)):
        torch.accelerator.set_device_index(bound.index)
    elif launch := current_launch(is_strict=not dist.is_initialized()):
        devices.select(launch.local_rank)
    elif dist.is_initialized():
        devices.select(local_rank_or(dist.get_rank()))


def _adopt(process_group: dist.ProcessGroup) -> Group:
    group = TorchGroup(process_group)
    if group.direct_device:
        _select_device()
    return _adopted.setdefault(process_group, group)


def _from_mesh(device_mesh: DeviceMesh) -> Group:
    # By identity: a mesh that equals an earlier one may be of a new process group.
    if id(device_mesh) not in _meshes:
        data, model = mesh.split(device_mesh)
        group = _meshes[id(device_mesh)] = copy.copy(as_group(data) if data else _SINGLE_PROCESS)
        group.peers = as_group(model) if model else None
        group.has_unknown_peers = mesh.leaves_out_stages(device_mesh)
        finalize(device_mesh, _meshes.pop, id(device_mesh))
    return _meshes[id(device_mesh)]
