"""What a way of dealing must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gatherlib.groups import Group
from gatherlib.loading.drawing import DrawnAhead
from gatherlib.loading.resume import Resume
from gatherlib.loading.sources.base import Keeps, Loaded, Reading, Source
from gatherlib.passes.turns import Turn

Draw = Callable[[Iterator[Turn]], DrawnAhead]
"""Draws turns ahead, with the ranks' shared random numbers."""


class Dealt(NamedTuple):
    turns: Iterator[Loaded]
    in_lockstep: bool
    """Whether every rank is sure to run every step."""
    ahead: DrawnAhead | None = None
    """If its turns know of the whole round."""


class Strategy(ABC):
    shares_data = True
    """Whether all ranks draw the same batches."""

    def __init__(self, group: Group, source: Source, even_steps: bool) -> None:
        self.group, self.source, self.even_steps = group, source, even_steps

    @property
    def needs_the_end(self) -> bool:
        """Whether the whole pass is to be drawn at its start."""
        return False

    def keeps(self, resume: Resume) -> Keeps:
        """Return a test for the places of this rank's real batches, if they are known by then."""
        return None

    @abstractmethod
    def deal(self, name: str, reading: Reading, resume: Resume, draw: Draw) -> Dealt:
        """Return this rank's share of the pass `name`. Every rank must call."""

    @abstractmethod
    def steps(self, batches: list[int]) -> int | None:
        """Return this rank's steps, if they are known, given the batches in each rank's source."""

    def fillers(self, batches: list[int]) -> int:
        """Return the fillers of a pass over all ranks, given the same as `steps`."""
        real = batches[0] if self.shares_data else sum(batches)
        return ((self.steps(batches) or 0) * self.group.size - real) * self.even_steps

    def lengths(self, stored: int) -> list[int] | None:
        """Return the argument for `steps`, if it is known without communication."""
        length = self.source.length()
        return None if length is None else [max(length - stored, 0)]

    def share_lengths(self) -> None:  # noqa: B027
        """Every rank calls it whenever the length of its source may have changed."""
