"""Starts a pass: the ranks agree on random numbers, draw, and check that they drew the same."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from gatherlib.attribution.loops import LOOPS
from gatherlib.errors import ArgumentError, RankMismatchError, by_rank
from gatherlib.exchange import engine
from gatherlib.exchange.headers import SHARDED_ADVICE, Call
from gatherlib.groups import Group
from gatherlib.loading.reader import PassReader
from gatherlib.loading.resume import Resume
from gatherlib.loading.sources import fingerprint, random_state, samplers
from gatherlib.loading.sources.random_state import GLOBAL_RNGS, SharedRandom
from gatherlib.loading.strategies.base import Strategy
from gatherlib.passes.record import Pass
from gatherlib.passes.turns import Turn

_SAMPLES_PER_TURN = 16  # What a turn itself costs in memory


def start_pass(
    strategy: Strategy, where: str, loader_id: int, resume: Resume | None, skip: int
) -> PassReader:
    """Return the reader of a new pass, without its first `skip` steps. Every rank must call.

    Raises RankMismatchError unless all ranks give the same `where`, and draw the same batches.
    """
    group, source, done = strategy.group, strategy.source, resume or Resume()
    done = replace(done, steps=max(done.steps, skip))
    engine.share(group, f"{where} and {done.steps} steps to skip", None)
    group.state.passes += 1
    name = f"pass {group.state.passes}"
    strategy.share_lengths()
    shared = share_random(strategy, resume)
    at_start, is_resumable = shared.states, resume is not None
    is_compared = is_resumable or (bool(_sharers(strategy)) and source.is_read_by_all)

    def draw(turns: Iterator[Turn]) -> tuple[Iterator[Turn], Turn | None]:
        context: Any = partial(drawing, strategy, shared) if at_start else nullcontext
        ahead = DrawnAhead(turns, reading.samples_ahead, context)
        _check_draws(strategy, name, ahead, is_resumable)
        return iter(ahead), ahead.last_turn

    # The saved run has made this pass's draws already.
    with random_state.untouched(random_state.rngs_in([]) if resume and resume.steps else []):
        reading = source.open(is_compared, is_resumable)
        turns, in_lockstep, last_turn = strategy.deal(name, reading, done, draw)
    facts = source.pads_batches, in_lockstep, at_start, resume, len(done.stored), last_turn
    return PassReader(Pass(name, loader_id, group, *facts, reading.refusals), turns, shared)


def share_random(strategy: Strategy, resume: Resume | None = None) -> SharedRandom:
    """Return the first rank's random numbers, or those that `resume` has. Every rank must call."""
    groups = _sharers(strategy)
    rngs = samplers.generators_of(strategy.source.loader) if groups or resume else []
    own = random_state.states_of(rngs)
    own = resume.restore(rngs, own) if resume else own
    states = engine.from_first(groups, f"sharing the states of {len(rngs)} generators", lambda: own)
    if resume:  # The loader's own generators go on from the resumed pass.
        random_state.set_states(rngs[GLOBAL_RNGS : len(resume.random)], states[GLOBAL_RNGS:])
    return SharedRandom(rngs, states)


@contextmanager
def drawing(strategy: Strategy, shared: SharedRandom) -> Iterator[None]:
    """In this block, the user's samplers and streams behave as they would in one process."""
    with shared.drawing(), samplers.unsplit(strategy.source.splitters):
        yield


class DrawnAhead:
    """Turns, drawn about `samples` at a time, since entering `context` is slow."""

    def __init__(
        self,
        turns: Iterator[Turn],
        samples: int,
        context: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._turns, self._samples, self._context = turns, samples, context
        self._drawn: deque[Turn] = deque()
        self.last_turn: Turn | None = None

    def draw(self) -> Turn | None:
        """Draw further, and return the furthest turn. None if there was no more."""
        budget, turn = self._samples, None
        with self._context():
            for turn in self._turns:
                self._drawn.append(turn)
                budget -= (turn.round_rows or 0) + _SAMPLES_PER_TURN
                if budget <= 0:
                    break
        if turn and turn.last:
            self.last_turn = turn._replace(batch=turn.batch._replace(content=None))
        return turn

    def __iter__(self) -> Iterator[Turn]:
        while self._drawn or self.draw():
            yield self._drawn.popleft()


def _sharers(strategy: Strategy) -> list[Group]:
    """The groups whose ranks must draw what this rank draws."""
    group = strategy.group
    shares = strategy.shares_data and group.size > 1
    return [members for members in (group if shares else None, group.peers) if members]


def _check_draws(strategy: Strategy, name: str, ahead: DrawnAhead, is_resumable: bool) -> None:
    group, source = strategy.group, strategy.source

    def draw() -> str:
        before = LOOPS.candidates()
        furthest = ahead.draw()
        if LOOPS.candidates() != before:
            raise ArgumentError(
                "This loader wraps a prepared one, which is dealt already. Loop over the "
                "wrapper as it is, without preparing it."
            )
        drawn = f"fingerprint {furthest.pass_fingerprint:08x}" if furthest else "no batch"
        if samplers.is_indexed(source.loader) and source.is_read_by_all:
            return f"{fingerprint.describe(source.loader.dataset)}, {drawn}"
        return drawn

    # Through the engine, a failure to draw reaches every rank.
    where = f"starting {name}"
    if strategy.shares_data and group.size > 1:
        drawn = _same(engine.share_result(group, Call(where), draw), SHARDED_ADVICE)
    else:
        drawn = engine.confirmed(group, where, draw) if is_resumable else draw()
    if group.peers:
        draws = engine.share(group.peers, "starting a pass", f"data rank {group.rank}, {drawn}")
        _same(draws, "The model-parallel peers of a rank must be given the same data as it.")


def _same(draws: list[Any], advice: str) -> Any:
    if len(set(draws)) > 1:
        found = by_rank(enumerate(draws))
        raise RankMismatchError(f"The ranks have drawn different batches:{found}\n{advice}")
    return draws[0]
