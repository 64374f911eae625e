"""The default: the ranks take turns at the batches that one process would see."""

from collections.abc import Iterable

from gatherlib.loading.resume import Resume
from gatherlib.loading.sources.base import Keeps, Reading
from gatherlib.loading.strategies.base import Dealt, Draw, Strategy
from gatherlib.passes.turns import Batch, deal, steps_for


class RoundRobin(Strategy):
    @property
    def needs_the_end(self) -> bool:
        return not self.even_steps  # A gather in the loop is refused unless the last round is full.

    def keeps(self, resume: Resume) -> Keeps:
        rank, size = self.group.rank, self.group.size
        return None if resume.stored else lambda place: place % size == rank

    def deal(self, name: str, reading: Reading, resume: Resume, draw: Draw) -> Dealt:
        rank, size = self.group.rank, self.group.size
        turns = deal(
            resume.without_stored(self.batches_to_deal(reading.batches)),
            rank,
            size,
            self.even_steps,
        )
        ahead = draw(resume.after_steps(turns))
        last = ahead.last_turn
        is_full = size == 1 or (last is not None and not (last.batches_dealt or 0) % size)
        return Dealt(reading.load(iter(ahead)), self.even_steps or is_full, ahead)

    def batches_to_deal(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        return batches

    def steps(self, batches: list[int]) -> int:
        # Where the length depends on random numbers, a pass follows rank 0's.
        return steps_for(batches[0], self.group.rank, self.group.size, self.even_steps)
