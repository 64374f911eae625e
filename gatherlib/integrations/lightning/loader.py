"""What Lightning's evaluation loops read in place of the user's loader."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from gatherlib.exchange.headers import Call
from gatherlib.loading.loader import PreparedLoader
from gatherlib.passes.step import Step


class EvaluationLoader:
    """It has the length of the user's loader, so Lightning's limits are those of one device.

    Lightning may read ahead, so the steps wait in a queue until their batches are used.
    """

    def __init__(self, prepared: PreparedLoader[Any]) -> None:
        self.prepared = prepared
        self.limit = float("inf")
        """The batches that one device would take."""
        self._steps: deque[Step] = deque()

    def take_step(self) -> tuple[Step, bool]:
        """Return the step of the next batch that Lightning uses, and whether its results count."""
        step = self._steps.popleft()
        return step, not step.filler and step.place < self.limit

    def __iter__(self) -> Iterator[Any]:
        self._steps.clear()
        for batch in self.prepared:
            self._steps.append(step := self.prepared.step)
            yield batch
            in_a_round = 1 if self.prepared.options.balance else self.prepared.group.size
            if (step.number + 1) * in_a_round >= self.limit:
                return

    def __len__(self) -> int:
        lengths = self.prepared.strategy.lengths(stored=0)
        if lengths is None:
            raise TypeError("This loader has no length.")
        # Sharded data has a place for each rank in each round.
        return max(lengths) * len(lengths)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "prepared":
            raise AttributeError(name)
        return getattr(self.prepared, name)


def closing_call(where: str, loaders: list[EvaluationLoader]) -> Call:
    """Return a call that fails if the ranks have drawn different batches from `loaders`."""
    records = filter(None, (loader.prepared.log.latest_pass for loader in loaders))
    marks = tuple(record.fingerprint * record.is_complete for record in records)
    return Call(where, hash(marks) % 2**32, may_wait_long=True)
