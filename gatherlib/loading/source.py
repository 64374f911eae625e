"""What the prepared loader needs from the two kinds of data: indexed, and streamed."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch.utils.data import DataLoader

from gatherlib.loading.dealing import Turn

Drawing: TypeAlias = Callable[[], AbstractContextManager[None]]
"""In this context, the user's samplers and streams behave as they would in one process."""


class Seat(NamedTuple):
    """Where a rank sits at the deal."""

    rank: int
    ranks: int
    runs_fillers: bool


class Opened(NamedTuple):
    turns: Iterator[Turn]
    """With the loaded batch as each turn's content."""
    furthest: Turn | None
    """The furthest turn that has been drawn so far. None if there is no batch."""


class Source(Protocol):
    pad_to: int | None
    """The size that short batches are padded to, if they are."""

    def open(self, seat: Seat, drawing: Drawing) -> Opened:
        """Start a pass."""

    def remainder(self, seat: Seat) -> int | None:
        """The next pass's remainder, if it can be known without starting the pass."""


def variant(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy of `loader` that has all its other settings, and yields its batches in order."""
    changed = copy.copy(loader)
    # DataLoader's __setattr__ refuses a new sampler, and subclasses have their own __init__.
    vars(changed).update(changes, in_order=True, _iterator=None)
    return changed
