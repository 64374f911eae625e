"""`dispatch_batches`: the first rank reads a loader, and sends its batches to the others."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

from gatherlib.errors import RankMismatchError
from gatherlib.exchange import engine
from gatherlib.groups import Group
from gatherlib.loading.checks import parts
from gatherlib.loading.sources.streamed import StreamedSource
from gatherlib.passes.turns import Batch


class Dispatcher:
    """Until `trusts_first_rank`, it checks that the first rank's stream is not only its own part.

    The others read one batch for that. If it differs, the stream may only be in another order on
    each rank, so they read along, and the ranks compare their samples before the last round.
    """

    def __init__(self, loader: Any, group: Group, trusts_first_rank: bool) -> None:
        self._loader, self._group, self.trusts_first_rank = loader, group, trusts_first_rank

    def share(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the first rank's batches. Raises RankMismatchError if they are not all the data."""
        group, unread = self._group, iter(batches)
        readers = [group, group.peers] if group.peers else [group]
        if not self.trusts_first_rank:
            first = engine.confirmed(group, "reading a stream", lambda: self._read(unread, 1))
            unread = chain(first, unread)
            self.trusts_first_rank = self._agree(_checksum(first))
            if not self.trusts_first_rank and parts.advice_for(self._loader):
                raise self._is_split()
        own: int | None = None
        for number in count():
            where = f"dispatching round {number}"
            dealt = engine.from_first(readers, where, lambda: list(islice(unread, group.size)))
            is_last = len(dealt) < group.size
            if not self.trusts_first_rank:
                read = self._read(unread, group.size + is_last) if group.rank else dealt
                own = (own or 0) + (_checksum(read) or 0) if read else own
                if is_last and not self._agree(own):
                    raise self._is_split()
                self.trusts_first_rank = is_last
            yield from dealt
            if is_last:
                return

    def check_first_batch(self) -> None:
        """Raise RankMismatchError unless the stream begins alike on all ranks that can read it."""
        source = StreamedSource(self._loader, self._group, even_batches=False)
        source.sums_samples = True
        unread = iter(source.open(is_compared=False, is_resumable=False).batches)
        first = engine.confirmed(self._group, "reading a stream", lambda: self._read(unread, 1))
        if not self._agree(_checksum(first)):
            raise self._is_split()

    def _read(self, unread: Iterator[Batch], batches: int) -> list[Batch]:
        try:
            return list(islice(unread, batches))
        except Exception:
            if self._group.rank == 0:
                raise
            return []  # Only the first rank need be able to read it.

    def _agree(self, checksum: int | None) -> bool:
        first, *others = engine.share(self._group, "comparing a stream", checksum)
        return all(other in (None, first) for other in others)

    def _is_split(self) -> RankMismatchError:
        return RankMismatchError(
            "The stream is not the same on every rank, and only the first rank's is read. "
            f"{parts.advice_for(self._loader) or 'Give every rank the same stream.'} To say that "
            "data is sharded, pass `gatherlib.prepare(loader, sharded=True)` to "
            "`accelerator.prepare`, or set a Trainer's `eval_data_is_sharded`. If the first rank "
            "has all of the data, pass `dispatch_batches=True`."
        )


def _checksum(batches: list[Batch]) -> int | None:
    return sum(batch.sample_sum for batch in batches) if batches else None
