"""Draws a pass's batches ahead of the loop, as one process would draw them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from gatherlib.passes.turns import Turn

_SAMPLES_PER_TURN = 16  # What a turn itself costs in memory


class DrawnAhead:
    """Turns, drawn about `samples` at a time, since entering `context` is slow."""

    def __init__(
        self,
        turns: Iterator[Turn],
        samples: int,
        context: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._turns, self._samples, self._context = turns, samples, context
        self.drawn: deque[Turn] = deque()
        self.last_turn: Turn | None = None

    def draw(self) -> Turn | None:
        """Draw further, and return the furthest turn. None if there was no more."""
        budget, turn = self._samples, None
        with self._context():
            for turn in self._turns:
                self.drawn.append(turn)
                budget -= (turn.round_rows or 0) + _SAMPLES_PER_TURN
                if budget <= 0:
                    break
        if turn and turn.last:
            self.last_turn = turn._replace(batch=turn.batch._replace(content=None))
        return turn

    def __iter__(self) -> Iterator[Turn]:
        while self.drawn or self.draw():
            yield self.drawn.popleft()
