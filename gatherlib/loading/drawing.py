"""Draws a pass's batches ahead of the loop, as one process would draw them."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice

from gatherlib.loading.sources import random_state
from gatherlib.passes.turns import Turn

_SAMPLES_PER_TURN = 16  # What a turn itself costs in memory
_FIRST_TURNS, _FIRST_SECONDS = 256, 0.01
_LATER_TURNS = 64


class DrawnAhead:
    """Turns, drawn several at a time, since entering `context` is slow.

    No more than about `samples` are ever ahead. With 0, as for a stream, that is one turn.
    """

    def __init__(
        self,
        turns: Iterator[Turn],
        samples: int,
        context: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._turns, self._samples, self._context = turns, samples, context
        self._turns_at_once: int | None = None
        self.drawn: deque[Turn] = deque()
        self.last_turn: Turn | None = None

    def draw(self) -> Turn | None:
        """Draw as far as is allowed, and return the furthest turn. None if there was no more."""
        with self._context():
            return self._draw(None)

    def draw_a_little(self, is_timed: bool) -> None:
        """Begin with enough to compare the ranks by, and leave the rest until it is needed."""
        with self._context():
            self._draw(1)
            deadline = time.monotonic() + _FIRST_SECONDS if is_timed else math.inf
            # If it drew in between the loop's own draws, the two would use the same numbers.
            if random_state.draws(lambda: self._draw(_FIRST_TURNS, deadline)):
                self._draw(None)
        self.catch_up(0)

    def catch_up(self, turns: int) -> None:
        """Be so many turns ahead, and from then on draw as the other ranks that are do."""
        if turns > len(self.drawn):
            with self._context():
                self._draw(turns - len(self.drawn))
        self._turns_at_once = min(len(self.drawn), _LATER_TURNS) or None

    def draw_to_the_end(self) -> Turn | None:
        """Return the last turn, unless the pass is too long for that."""
        if self.last_turn is None and self._turns_at_once:
            self._turns_at_once = None
            self.draw()
        return self.last_turn

    def __iter__(self) -> Iterator[Turn]:
        while True:
            while self.drawn:
                yield self.drawn.popleft()
            with self._context():
                if self._draw(self._turns_at_once) is None:
                    return

    def _draw(self, most: int | None, deadline: float = math.inf) -> Turn | None:
        budget, turn = self._samples, None
        for turn in islice(self._turns, most):
            self.drawn.append(turn)
            budget -= (turn.round_rows or 0) + _SAMPLES_PER_TURN
            if budget <= 0 or (deadline < math.inf and time.monotonic() > deadline):
                break
        if turn and turn.last:
            self.last_turn = turn._replace(batch=turn.batch._replace(content=None))
        return turn
