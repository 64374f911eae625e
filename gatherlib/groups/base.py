"""What gatherlib needs from a transport, and the transport of a single process."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from gatherlib.groups import devices

if TYPE_CHECKING:
    from gatherlib.groups.device_link import DeviceLink

Buffer: TypeAlias = bytearray | memoryview
"""Flat bytes on the host: `len` is the size."""

Block: TypeAlias = Buffer | torch.Tensor
"""Flat bytes on the host, or as a uint8 tensor on the group's `direct_device`."""

Transfers: TypeAlias = Sequence[tuple[int, Block]]
"""Blocks, each with the rank at the other end."""

TAG = 0x6A7
"""Keeps our messages apart from the user's own, which have tag 0 by default."""


_NOTE_KEY = "gatherlib/note"


def as_tensor(block: Block) -> torch.Tensor:
    return block if isinstance(block, torch.Tensor) else torch.frombuffer(block, dtype=torch.uint8)


@dataclass
class GroupState:
    """What a group's ranks all remember of earlier calls, and so need not agree on again."""

    frame_sizes: deque[int] = field(default_factory=lambda: deque([0], maxlen=32))
    classes: set[tuple[frozenset[str], int | None]] = field(default_factory=set)
    """The classes that have been rebuilt without a fault, each with the `dst` of that call."""
    device_bytes: int = 0
    """The most device memory that every rank is known to have found for a gather."""
    exchanges: int = 0
    passes: int = 0
    new_loaders: int = 0
    """The loaders prepared since the latest exchange. With `exchanges`, it names a loader."""
    has_announced: bool = False
    """Whether this rank has told the others of an error, such as in loading a batch."""
    had_error: bool = False
    """Whether it has had such an error since the latest exchange."""
    store_call: Any = None
    """The latest question to the store, which may still be under way."""
    failure: str | None = None
    """Why the group can no longer be used."""


class Group(ABC):
    """Ranks that gather together: this one's `rank`, their `size`, and this one's `device`."""

    backend: str
    peers: "Group | None" = None
    """The ranks outside the group that must get the same batches as this one."""
    has_unknown_peers = False
    """Whether there are more such ranks, which may not be making the same calls."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.state = GroupState()

    @property
    def device(self) -> torch.device:
        return devices.own()

    @property
    def direct_device(self) -> torch.device | None:
        """Tensors on this device travel without passing through the host."""
        return None

    @property
    def prefers_collectives(self) -> bool:
        """Whether host data is to be broadcast, since sends would cost memory for each peer."""
        return False

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, backend={self.backend!r})"

    @abstractmethod
    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        """Every rank's frame, end to end. All have one length, and none starts with a 0 byte."""

    @abstractmethod
    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        """Send and receive at once. Both ends must agree on each block's length and place."""

    def store(self) -> Any:
        """The job's `torch.distributed.Store`, or None."""
        return None

    def announce(self, text: str | None) -> None:
        """Leave a note for ranks that wait for this one, or take it back. It does not wait."""
        if (store := self.store()) is not None:
            store.set(_NOTE_KEY, text or "")

    def announcement(self) -> str | None:
        """Return a note that any rank has left."""
        store = self.store()
        return store.get(_NOTE_KEY).decode() if store and store.check([_NOTE_KEY]) else None

    def broadcast(self, block: Buffer, sender: int, timeout: float | None) -> None:
        """Only a group that `prefers_collectives` needs it."""
        raise NotImplementedError

    def device_link(self, timeout: float | None) -> "DeviceLink":
        """Only a group with a `direct_device` needs it. All ranks make the first call together."""
        raise NotImplementedError

    def wait_for_all(self, timeout: float | None) -> None:  # noqa: B027
        """Call it before an exchange that ranks may reach hours apart, in case of a watchdog."""

    def disconnect(self) -> None:  # noqa: B027
        """Let ranks that wait for this one know that it will not come."""


class SingleProcess(Group):
    """A world of one."""

    backend = "none"

    def __init__(self) -> None:
        super().__init__(0, 1)

    @property
    def direct_device(self) -> torch.device | None:
        return devices.in_use()

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        return frame

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        assert not sends and not receives, "a world of one has no peers"
