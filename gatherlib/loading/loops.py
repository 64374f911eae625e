"""Which loops over prepared loaders are running. This is gatherlib's only "current" state."""

import dis
import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, pairwise
from types import FrameType

from gatherlib.loading.steps import Pass, Step

_ENDED_LOOPS_KEPT = 8
_PASS_ON = ("gatherlib", "tqdm", "rich")  # Their generators do not read ahead.
_FOR = dis.opmap["FOR_ITER"]

now = count(1).__next__
"""A clock that only orders events."""


@dataclass(eq=False)
class Loop:
    """A pass, and how the user's code has gone about it."""

    record: Pass
    opened_at: int
    stepped_at: int
    callers: dict[int, int]
    is_plain_for: bool
    """Whether a `for` statement reads the loader, at most through a progress bar."""
    step: Step | None = None
    steps: int = 0
    ended: bool = False
    thread: int = field(default_factory=threading.get_ident)
    was_asked: bool = False
    """Whether a gather has found it to be the innermost."""
    used_at_first_step: bool = False
    """If so, the loop does not read ahead."""
    gathers: int = 0
    gathered_step: int = 0
    follows_gap: bool = False
    """Whether the step before `gathered_step` went by without a gather."""

    def advance(self, step: Step) -> None:
        self.step, self.steps = step, self.steps + 1
        self.stepped_at, self.thread = now(), threading.get_ident()
        if self not in _running:  # It was set aside, and turns out to go on.
            _running.append(self)

    @property
    def is_settled(self) -> bool:
        """Whether its results have been taken, so that later data is another loop's."""
        return self.record.claimed or self.record.remainder == 0


_running: list[Loop] = []
_ended: list[Loop] = []


@contextmanager
def running(record: Pass, opened_at: int) -> Iterator[Loop]:
    """Track a loop. After a `break`, Python closes the loader's generator, which ends the block."""
    # Above this frame are the context manager's and the loader's own.
    loop = _begin(record, opened_at, sys._getframe(2))
    loader = record.loader()
    # An iterator that outlives its `break` is set aside by the loader's next pass.
    _running[:] = [x for x in _running if x.record.loader() is not loader] + [loop]
    try:
        yield loop
    finally:
        loop.ended = True
        if loop in _running:
            _running.remove(loop)
            earlier = [x for x in _ended if x.record.loader() is not loader and not x.is_settled]
            _ended[:] = [*earlier[-_ENDED_LOOPS_KEPT:], loop]


def innermost() -> Loop | None:
    return _running[-1] if _running else None


def recent() -> list[Loop]:
    """The loops that data may come from now: the innermost running one, then those that ended."""
    if _running and not (_ended and _ended[-1].stepped_at > _running[-1].stepped_at):
        return _running[-1:]
    ended = _ended[-1:] + [x for x in _ended[-2::-1] if x.record.loader() is not None]
    if _running:
        return [_running[-1], *(x for x in ended if x.stepped_at > _running[-1].stepped_at)]
    return ended


def are_interleaved() -> bool:
    return any(_interleaved(outer, inner) for outer, inner in pairwise(_running))


def _interleaved(outer: Loop, inner: Loop) -> bool:
    """Whether two running loops are zipped. A nested loop opens within one step of the outer."""
    if outer.stepped_at > inner.opened_at:
        return True
    if outer.steps != 1 or outer.was_asked or outer.used_at_first_step:
        return False
    # In its first step, `zip(a, tqdm(b))` looks nested, since tqdm opens `b` late. But one
    # instruction of one frame has asked for both batches.
    frames = outer.callers.keys() & inner.callers.keys()
    return bool(frames) and all(outer.callers[frame] == inner.callers[frame] for frame in frames)


def _begin(record: Pass, opened_at: int, generator: FrameType) -> Loop:
    """Note who asks for the first batch: through any generators, up to a plain function."""
    frames = []
    frame = generator.f_back
    while frame:
        frames.append(frame)
        frame = frame.f_back if frame.f_code.co_flags & inspect.CO_GENERATOR else None
    readers = [f for f in frames if f.f_globals.get("__name__", "").split(".")[0] not in _PASS_ON]
    is_plain_for = len(readers) == 1 and readers[0].f_code.co_code[readers[0].f_lasti] == _FOR
    return Loop(record, opened_at, now(), {id(f): f.f_lasti for f in frames}, is_plain_for)
