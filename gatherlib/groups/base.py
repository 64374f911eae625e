"""What gatherlib needs from a transport, and the transport of a single process."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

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
    exchanges: int = 0
    passes: int = 0
    new_loaders: int = 0
    """The loaders prepared since the latest exchange. With `exchanges`, it names a loader."""
    has_announced: bool = False
    """Whether this rank has told the others that it cannot load a batch."""
    had_load_error: bool = False
    """Whether it has had such an error since the latest exchange."""
    failure: str | None = None
    """Why the group can no longer be used."""


class Group(ABC):
    """Ranks that gather together: this one's `rank`, their `size`, and this one's `device`."""

    backend: str
    direct_device: torch.device | None = None
    """Tensors on this device travel without passing through the host."""
    peers: "Group | None" = None
    """The ranks outside the group that must get the same batches as this one."""
    has_unknown_peers = False
    """Whether there are more such ranks, which may not be making the same calls."""
    largest_message = 1 << 30

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.state = GroupState()

    @property
    def device(self) -> torch.device:
        if torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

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

    def connect_devices(self) -> None:  # noqa: B027
        """All ranks call this before any of them transfers tensors."""


class SingleProcess(Group):
    """A world of one."""

    backend = "none"

    def __init__(self) -> None:
        super().__init__(0, 1)

    @property
    def direct_device(self) -> torch.device | None:  # type: ignore[override]
        return self.device if torch.cuda.is_initialized() else None

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        return frame

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        assert not sends and not receives, "a world of one has no peers"
