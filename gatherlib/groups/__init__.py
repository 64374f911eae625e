"""The ranks that gather together. All communication happens in this package."""

from gatherlib.groups.base import Block, Buffer, Group
from gatherlib.groups.discovery import GroupLike, as_group, init

__all__ = ["Block", "Buffer", "Group", "GroupLike", "as_group", "init"]
