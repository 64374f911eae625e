"""`split_last=True`: the last batches are cut smaller, until each rank has one."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise

from gatherlib.errors import ArgumentError
from gatherlib.loading.resume import Resume
from gatherlib.loading.sources import samplers
from gatherlib.loading.strategies.round_robin import RoundRobin
from gatherlib.passes.turns import Batch

_MOST_HELD_PER_RANK = 4


class SplitLast(RoundRobin):
    needs_the_end = True  # To refuse at once what cannot be cut

    def keeps(self, resume: Resume) -> None:
        return None

    def batches_to_deal(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Raises ArgumentError if the last batches have too few samples to be cut."""
        ranks, count, spare = self.group.size, 0, 0
        held: deque[Batch] = deque()
        for count, batch in enumerate(batches, 1):
            if count == 1:
                self._check_possible(batch)
            held.append(batch)
            spare += _spare(batch)
            # Hold back enough to make a batch for every other rank.
            while len(held) > 1 and (
                spare - _spare(held[0]) >= ranks - 1 or len(held) > _MOST_HELD_PER_RANK * ranks
            ):
                spare -= _spare(held[0])
                yield held.popleft()
        missing = -count % ranks
        if missing > spare:
            raise _impossible(f"{count} batches cannot be cut into a multiple of {ranks}")
        pieces = [1] * len(held)
        for _ in range(missing):  # Each further cut goes where it leaves the largest pieces.
            sizes = [(batch.rows or 0) / (n + 1) for batch, n in zip(held, pieces, strict=True)]
            pieces[max(reversed(range(len(held))), key=sizes.__getitem__)] += 1
        place = count - len(held)
        for batch, number in zip(held, pieces, strict=True):
            rows = batch.rows or 0
            for start, stop in pairwise(-(-rows * n // number) for n in range(number + 1)):
                piece = (
                    batch if number == 1 else self.source.select(batch, list(range(start, stop)))
                )
                yield piece._replace(place=place)
                place += 1

    def fillers(self, batches: list[int]) -> int:
        return 0

    def _check_possible(self, first: Batch) -> None:
        """Refuse now what would be refused at the end of a long pass."""
        length, loader = self.source.length(), self.source.loader
        is_even = (
            samplers.is_indexed(loader) and length is not None and not length % self.group.size
        )
        if is_even or isinstance(loader, (list, tuple)):
            return
        batcher = getattr(loader, "batch_sampler", None)
        if first.rows is None or getattr(batcher, "batch_size", None) == 1:
            raise _impossible("its batches have one sample each, or an unknown number")
        self.source.select(first, [0])


def _spare(batch: Batch) -> int:
    """How often it can be cut."""
    return max((batch.rows or 0) - 1, 0)


def _impossible(reason: str) -> ArgumentError:
    return ArgumentError(
        f"split_last=True cannot give every rank a batch in each round, since {reason}. Use a "
        "larger batch size or fewer ranks, or even_steps=False if the model has no collectives."
    )
