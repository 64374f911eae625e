"""What gatherlib needs from a transport, and the transport of a single process."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

import torch

Buffer: TypeAlias = bytearray | memoryview
"""Flat bytes: `len` is the size."""

Transfers: TypeAlias = Sequence[tuple[int, Buffer]]
"""Buffers, each with the rank at the other end."""


class Group(ABC):
    """Ranks that gather together: this one's `rank`, their `size`, and this one's `device`."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.device = device

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rank={self.rank}, size={self.size}, device='{self.device}')"

    @abstractmethod
    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        """Return every rank's frame, end to end. All frames must have one length."""

    @abstractmethod
    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        """Send and receive at once. Both ends must agree on each buffer's length."""


class Alone(Group):
    """A world of one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(0, 1, device)

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        return frame

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        assert not sends and not receives, "a world of one has no peers"
