"""The ranks that gather together. All communication happens in this package.

`base` says what a `Group` must do. `torch_group` (over `gloo` and `device_link`) and `mpi_group`
do it, and share `waiting`. `discovery` finds the job's group, with `launchers` and `mesh`, and
`joining` makes one. `devices` knows the accelerator. `alarm`, `counter` and `meeting` use the job's
store.
"""

from gatherlib.groups.base import Block, Buffer, Group
from gatherlib.groups.discovery import GroupLike, as_group, init

__all__ = ["Block", "Buffer", "Group", "GroupLike", "as_group", "init"]
