"""The choices that shape a prepared loader, and one pass over it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from gatherlib.loading.dealing import Batch
from gatherlib.loading.steps import Pass


class Recut(Protocol):
    """Rearranges the batches before they are dealt, to match another library's."""

    @property
    def pads(self) -> bool:
        """Whether a batch may mix real and repeated samples."""

    def __call__(self, batches: Iterable[Batch], record: Pass) -> Iterator[Batch]: ...

    def count(self, batches: int) -> int:
        """How many batches it makes of so many."""


@dataclass(frozen=True)
class Options:
    """Those of `prepare`, then those that only integrations set."""

    even_batches: bool = False
    even_steps: bool = True
    sharded: bool = False
    balance: bool = False

    dispatch: bool = False
    """One rank reads the loader, and sends the batches."""
    recut: Recut | None = None
    finish: Callable[[Any], Any] | None = None
    """Applied to each batch just before it is yielded."""
    skip_steps: int = 0


@dataclass(frozen=True)
class Replay:
    """Makes a pass one that can be drawn again, and takes up one that was."""

    random: list[Any] = field(default_factory=list)
    """States for the first so many generators. The others are taken as they are."""
    steps: int = 0
    """Steps that have been run."""
    order: int | None = None
    """What the last of those steps must have as its `order`."""
    done: Mapping[int, int] = field(default_factory=dict)
    """The fingerprint of each batch that need not be dealt again, by its place."""
    on_start: Callable[[], Callable[[Pass], None] | None] | None = None
    """A weak reference, since a replay lapses with whoever asked for it."""
