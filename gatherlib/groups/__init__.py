"""The ranks that gather together. All communication happens in this package.

`base` says what a `Group` must do. `torch_group` (over `gloo` and `nccl`) and `mpi_group` do it,
and share `waiting`. `discovery` finds the job's group, with `launchers`, `mesh` and `restarts`.
`counter` is a number that all ranks can add to.
"""

from gatherlib.groups.base import Block, Buffer, Group
from gatherlib.groups.discovery import GroupLike, as_group, init

__all__ = ["Block", "Buffer", "Group", "GroupLike", "as_group", "init"]
