"""Keeps ranks in step when each has its own data, of any length."""

import copy
from collections.abc import Iterator
from itertools import count
from typing import Any

from gatherlib import engine
from gatherlib.groups import Group
from gatherlib.loading.dealing import Batch, Turn, samples_in


def in_lockstep(own_turns: Iterator[Turn], group: Group, pass_name: str) -> Iterator[Turn]:
    """Yield this rank's turns, then fillers for as long as any other rank has a batch."""
    spare: Batch | None = None
    for number in count():
        where = f"loading step {number} of {pass_name}"
        own = next(own_turns, None)
        reports = engine.share(group, where, own and (samples_in(own.batch.rows), own.last))
        real = [report for report in reports if report]
        if not real:
            return
        last = all(is_last for _, is_last in real)
        if number == 0 and len(real) < group.size:
            lender = reports.index(real[0])
            offer = tuple(own.batch) if own and group.rank == lender else None
            offers: list[Any] = engine.share(group, f"{where}, lending a batch", offer)
            spare = Batch(*offers[lender])
        # Copies, since loops change their batches: `labels = batch.pop("labels")`.
        if own and own.last and not last:
            spare = copy.deepcopy(own.batch)
        batch = own.batch if own else copy.deepcopy(spare)
        assert batch is not None
        yield Turn(number, batch, not own, False, last, len(real), sum(n for n, _ in real), 0)
        if last:
            return
