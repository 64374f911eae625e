"""`balance=True`: each rank takes the next batch when it is free."""

import uuid
from collections.abc import Iterator

from gatherlib.errors import ArgumentError
from gatherlib.exchange import engine
from gatherlib.groups import Group
from gatherlib.groups.counter import SharedCounter
from gatherlib.loading.resume import Resume
from gatherlib.loading.sources.base import Reading, Source
from gatherlib.loading.strategies.base import Dealt, Draw, Strategy
from gatherlib.passes.turns import Turn, deal


class Balanced(Strategy):
    def __init__(self, group: Group, source: Source, sharded: bool) -> None:
        super().__init__(group, source, even_steps=False)
        if sharded:
            problem = "every rank to have all the data, so it does not go with sharded=True"
        elif group.peers:
            problem = "a model without collectives, but the mesh is model-parallel"
        elif group.store() is None:
            problem = "torch.distributed's store. Under MPI, set MASTER_ADDR and MASTER_PORT"
        else:
            return
        raise ArgumentError(f"balance=True needs {problem}.")

    def deal(self, name: str, reading: Reading, resume: Resume, draw: Draw) -> Dealt:
        # The store outlives a restart, so the pass's own name would not do for the counter.
        key = engine.from_first([self.group], f"balancing {name}", lambda: uuid.uuid4().hex)
        turns = iter(draw(resume.after_steps(deal(resume.without_stored(reading.batches), 0, 1))))
        return Dealt(reading.load(_won(turns, SharedCounter(self.group, key))), in_lockstep=False)

    def steps(self, batches: list[int]) -> None:
        return None


def _won(turns: Iterator[Turn], counter: SharedCounter) -> Iterator[Turn]:
    """Make the turns of a whole pass idle, except those that this rank wins."""
    won = -1
    for turn in turns:
        if won < turn.number:
            won = counter.take()
        yield turn._replace(idle=won != turn.number, round_rows=None)
    counter.close()
