"""Finds the group that a launcher, or the user, has set up."""

import os
from typing import TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from gatherlib.errors import GatherError
from gatherlib.groups.base import Alone, Group
from gatherlib.groups.torch_group import TorchGroup

GroupLike: TypeAlias = Group | dist.ProcessGroup | None

_CPU = torch.device("cpu")
_ALONE = Alone(_CPU)

# One Group for each process group: the wire keeps state per Group that all ranks must share.
_adopted: WeakKeyDictionary[dist.ProcessGroup, Group] = WeakKeyDictionary()


def init() -> Group:
    """Join the job that a launcher started, or adopt the process group that exists.

    It is safe to call twice. Without a launcher it returns a world of one.

    >>> world = init()
    >>> world.rank, world.size
    (0, 1)
    """
    if not dist.is_initialized():
        if "RANK" not in os.environ and int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return _ALONE
        try:
            dist.init_process_group("gloo")
        except ValueError as error:
            raise GatherError(
                f"The launcher's variables are incomplete ({error}). Start the script with "
                "torchrun, or unset RANK and WORLD_SIZE to run it as one process."
            ) from error
    return as_group(dist.group.WORLD)


def as_group(group: GroupLike) -> Group:
    """The Group for what a user passed as `group=`."""
    if group is None:
        return init()
    if isinstance(group, Group):
        return group
    if isinstance(group, dist.ProcessGroup):
        if group not in _adopted:
            _adopted[group] = TorchGroup(group, _CPU)
        return _adopted[group]
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise GatherError("This rank is not in that group. Only its members may use it.")
    raise GatherError(f"`group` must be a ProcessGroup or the result of `init()`, not {group!r}.")
