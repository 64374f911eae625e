"""`sharded=True`: each rank has its own data, of any length."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from gatherlib.errors import GatherError
from gatherlib.exchange import engine
from gatherlib.loading.resume import Resume
from gatherlib.loading.sources.base import Reading
from gatherlib.loading.strategies.base import Dealt, Draw, Strategy
from gatherlib.passes.turns import Batch, Turn, deal, samples_in


class Sharded(Strategy):
    shares_data = False
    needs_the_end = True  # To check that the parts do not overlap
    _lengths: list[Any]

    def deal(self, name: str, reading: Reading, resume: Resume, draw: Draw) -> Dealt:
        rank, size = self.group.rank, self.group.size
        batches = (batch._replace(place=batch.place * size + rank) for batch in reading.batches)
        own = draw(deal(resume.without_stored(batches, lambda p: p % size == rank), 0, 1))
        unknown = {"round_rows": None, "batches_dealt": None, "pass_fingerprint": 0}
        turns: Iterator[Turn] = (
            turn._replace(batch=turn.batch._replace(content=batch), **unknown)  # type: ignore[arg-type]
            for turn, batch in reading.load(iter(own))
        )
        turns = resume.after_steps(self._in_lockstep(turns, name) if self.even_steps else turns)
        return Dealt(((turn, turn.batch.content) for turn in turns), self.even_steps)

    def steps(self, batches: list[int]) -> int:
        return max(batches) if self.even_steps else batches[self.group.rank]

    def lengths(self, stored: int) -> list[int] | None:
        own = self.source.length()
        lengths: list[Any] = self._lengths if self.even_steps else [own] * self.group.size
        return None if stored or None in lengths or own != lengths[self.group.rank] else lengths

    def share_lengths(self) -> None:
        if self.even_steps:
            self._lengths = engine.share(self.group, "counting the shards", self.source.length())

    def _in_lockstep(self, own_turns: Iterator[Turn], name: str) -> Iterator[Turn]:
        """Yield this rank's turns, then fillers for as long as any other rank has a batch."""
        group, spare = self.group, None
        for number in count():
            where = f"loading step {number} of {name}"
            try:
                own = next(own_turns, None)
            except Exception as error:  # The others are waiting to hear of this rank's batch.
                with suppress(GatherError):
                    engine.refuse(group, error, None, where)
                raise
            mine = own and (samples_in(own.batch.rows), own.last, own.has_padding)
            reports = engine.share(group, where, mine)
            real = [report for report in reports if report]
            if not real:
                return
            rows, ends, repeats = zip(*real, strict=True)
            is_short, last = len(real) < group.size, all(ends)
            if number == 0 and is_short:
                lender = reports.index(real[0])
                offer: Any = tuple(own.batch) if own and group.rank == lender else None
                spare = Batch(*engine.share(group, f"{where}, lending a batch", offer)[lender])
            # Copies, since loops change their batches: `labels = batch.pop("labels")`.
            if own and own.last and not last:
                spare = copy.deepcopy(own.batch)
            batch = own.batch if own else copy.deepcopy(spare)
            assert batch is not None
            yield Turn(
                number, batch, not own, False, last, sum(rows), is_short or any(repeats), None, 0
            )
            if last:
                return
