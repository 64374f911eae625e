"""What the prepared loader needs from the two kinds of data: indexed, and streamed."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch.utils.data import DataLoader

from gatherlib.loading.dealing import Batch, Turn

Drawing: TypeAlias = Callable[[], AbstractContextManager[None]]
"""In this context, the user's samplers and streams behave as they would in one process."""

Loaded: TypeAlias = tuple[Turn, Any]
"""A turn, and its batch as the loader gives it."""


class Deal(NamedTuple):
    """How one pass is dealt."""

    turns: Callable[[Iterable[Batch]], Iterator[Turn]]
    drawing: Drawing = nullcontext
    claim: Callable[[Iterator[Turn]], Iterator[Turn]] = iter
    """Sees each turn just before its batch is loaded, and may make it idle."""
    compared: bool = False
    """Whether the fingerprints are needed."""
    replayable: bool = False
    """Whether another process must be able to draw this pass again."""


class Opened(NamedTuple):
    turns: Iterator[Loaded]
    furthest: Turn | None
    """The furthest turn that has been drawn so far. None if there is no batch."""


class Source(Protocol):
    pad_to: int | None
    """The size that short batches are padded to, if they are."""

    def open(self, deal: Deal) -> Opened:
        """Start a pass."""

    def remainder(self, deal: Deal) -> int | None:
        """The next pass's remainder, if it can be known without starting the pass."""


def variant(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy of `loader` that has all its other settings, and yields its batches in order."""
    changed = copy.copy(loader)
    # DataLoader's __setattr__ refuses a new sampler, and subclasses have their own __init__.
    vars(changed).update(changes, in_order=True, _iterator=None)
    return changed
