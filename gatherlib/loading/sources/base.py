"""What a pass needs from the user's data, whether that is indexed or streamed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

from gatherlib.errors import ArgumentError
from gatherlib.groups import Group
from gatherlib.loading.sources import counting, samplers
from gatherlib.passes.turns import Batch, Turn
from gatherlib.payload.rows import common_rows, select_rows

Loaded: TypeAlias = tuple[Turn, Any]
"""A turn, and its batch as the loader gives it, or a `LoadFailure`."""

Keeps: TypeAlias = Callable[[int], bool] | None
"""Whether this rank will use the batch at a place. A source may put off its work on the others."""


class LoadFailure(list[Exception]):
    """Holds the error that loading a batch raised, until the user's loop asks for that batch."""


class Reading(NamedTuple):
    """One pass over a source."""

    batches: Iterable[Batch]
    """All that one process would see. Nothing is drawn until they are read."""
    load: Callable[[Iterator[Turn]], Iterator[Loaded]]
    samples_ahead: int = 0
    """How far to draw before the batches are needed."""


class Source(ABC):
    pads_batches = False
    """Whether a batch may mix real and repeated samples."""
    is_read_by_all = True
    is_checked = True
    """False under `check_data=False`."""

    def __init__(self, loader: Any, group: Group) -> None:
        self.loader = loader
        self.splitters = samplers.splitting_samplers(loader, group.size)

    @abstractmethod
    def open(self, is_compared: bool, is_resumable: bool, keeps: Keeps = None) -> Reading:
        """Begin a pass. Its fingerprints may be needed, or another process may draw it again."""

    def rehearsal(self) -> AbstractContextManager[Reading | None]:
        """The next pass, if it can be drawn without a trace."""
        return nullcontext()

    def select(self, batch: Batch, rows: list[int]) -> Batch:
        """Return a batch of those of its samples. Raises ArgumentError if it cannot be cut."""
        if common_rows(batch.content) != batch.rows:
            raise ArgumentError(
                "A batch of this loader cannot be cut, since not all of its fields have one row "
                "per sample. Leave out split_last=True and split_batches=True."
            )
        content = select_rows(batch.content, rows, batch.rows)
        return batch._replace(content=content, rows=len(rows), size=len(rows))

    def state_dict(self) -> Any:
        """Return the loader's own state, as it was after the batches that have been yielded."""
        return self.loader.state_dict()

    def length(self) -> int | None:
        """Return the number of batches that the loader claims, if it does."""
        with samplers.unsplit(self.splitters):
            return samplers.length_of(self.loader)

    def count(self, limit: int) -> int | None:
        """Return the number of batches that the loader has, or None if that is above `limit`."""
        with samplers.unsplit(self.splitters):
            return counting.count_up_to(self.loader, limit)
