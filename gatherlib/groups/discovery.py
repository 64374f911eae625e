"""Finds the group that a launcher, or the user, has set up."""

import copy
import os
import sys
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal, TypeAlias, Union
from weakref import WeakKeyDictionary, finalize

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from gatherlib import settings
from gatherlib.errors import ArgumentError, GatherError, RankLostError, not_a_member
from gatherlib.groups import mesh, restarts
from gatherlib.groups.base import Group, SingleProcess
from gatherlib.groups.launchers import Launch, current_launch, local_size, meeting_point
from gatherlib.groups.torch_group import TorchGroup, backends_of

if TYPE_CHECKING:
    from mpi4py import MPI

GroupLike: TypeAlias = Union[Group, dist.ProcessGroup, DeviceMesh, "MPI.Comm", None]
Backend: TypeAlias = Literal["gloo", "nccl", "mpi"]

_SINGLE_PROCESS = SingleProcess()
_GLOO_TIMEOUT = 1800

# One Group for each: a Group remembers things that all of its ranks must share.
_adopted: WeakKeyDictionary[dist.ProcessGroup, Group] = WeakKeyDictionary()
_meshes: dict[int, Group] = {}
_mpi_world: Group | None = None


def init(backend: Backend | None = None, *, timeout: float | None = None) -> Group:
    """Join the job that a launcher started, or adopt the process group that exists.

    It selects this rank's GPU, unless the script has chosen one. It is safe to call twice.
    Without a launcher it returns a world of one.

    Args:
        backend: By default Gloo, with NCCL beside it for CUDA tensors. Under `mpiexec` without
            MASTER_ADDR, MPI itself.
        timeout: Seconds that a new process group waits for its ranks, now and in each operation.

    >>> world = init()
    >>> world.rank, world.size
    (0, 1)
    """
    if backend not in (None, "gloo", "nccl", "mpi"):
        raise ArgumentError(f"`backend` must be 'gloo', 'nccl' or 'mpi', not {backend!r}.")
    launch = current_launch()
    _select_gpu(launch)
    if backend == "mpi":
        return _join_mpi()
    if launch and not (dist.is_initialized() or _mpi_world):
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
    if world.size == 1 and (launch := current_launch()) and launch.size > 1:
        raise GatherError(
            f"The launcher says that the job has {launch.size} ranks ({launch.size_variable}), but "
            f"the {world.backend} group has 1, so each process would work alone. Call "
            "`gatherlib.init()` before anything else sets up a group. For MPI, use the `mpiexec` "
            "of the library that mpi4py is built on."
        )
    return world


def _join(launch: Launch, backend: Backend | None, timeout: float | None) -> None:
    place = meeting_point()
    if launch.launcher == "MPI" and launch.size > 1 and backend is None and place is None:
        _join_mpi()
        return
    if launch.size == 1 and "MASTER_ADDR" not in os.environ:
        return
    if place is None:
        raise GatherError(
            f"The launcher's variables are incomplete: {launch.size_variable} says {launch.size} "
            "ranks, but MASTER_ADDR does not say where they meet. Set it, or under Slurm start "
            f"the script with `srun`. To run one process, unset {launch.size_variable}."
        )
    # Libraries that start later, such as DeepSpeed and Accelerate, read these too.
    os.environ.update(MASTER_ADDR=place[0], MASTER_PORT=place[1], WORLD_SIZE=str(launch.size))
    os.environ.update(RANK=str(launch.rank), LOCAL_RANK=str(launch.local_rank))
    # NCCL refuses two ranks on one GPU.
    has_own_gpu = torch.cuda.device_count() >= local_size()
    default = "cpu:gloo,cuda:nccl" if has_own_gpu and dist.is_nccl_available() else "gloo"
    limit = timedelta(seconds=timeout) if timeout else None
    # The group's own limit would cut a longer GATHERLIB_TIMEOUT short.
    if not limit and (settings.timeout() or 0) > _GLOO_TIMEOUT:
        limit = timedelta(seconds=settings.timeout() or 0)
    try:
        store = None
        if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
            patience = limit or timedelta(seconds=_GLOO_TIMEOUT)
            store = restarts.fresh_store(launch.rank, launch.size, patience)
        dist.init_process_group(backend or default, None, limit, launch.size, launch.rank, store)
    except (RuntimeError, ValueError) as error:
        raise RankLostError(
            f"Rank {launch.rank} of {launch.size} could not join the job at {':'.join(place)}. "
            f"Check that every rank has started, and can reach it. ({error})"
        ) from error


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


def _select_gpu(launch: Launch | None) -> None:
    cuda = torch.cuda
    if launch and cuda.is_available():
        local = launch.local_rank % cuda.device_count()
        # A script may have put its model on the right GPU without selecting that.
        if not cuda.is_initialized() or (
            cuda.memory_allocated(local) and not cuda.memory_allocated()
        ):
            cuda.set_device(local)


def _adopt(process_group: dist.ProcessGroup) -> Group:
    if "nccl" in backends_of(process_group).values():
        _select_gpu(current_launch())
    return _adopted.setdefault(process_group, TorchGroup(process_group))


def _from_mesh(device_mesh: DeviceMesh) -> Group:
    # By identity: a mesh that equals an earlier one may be of a new process group.
    if id(device_mesh) not in _meshes:
        data, model = mesh.split(device_mesh)
        group = _meshes[id(device_mesh)] = copy.copy(as_group(data) if data else _SINGLE_PROCESS)
        group.peers = as_group(model) if model else None
        group.has_unknown_peers = mesh.leaves_out_stages(device_mesh)
        finalize(device_mesh, _meshes.pop, id(device_mesh))
    return _meshes[id(device_mesh)]
