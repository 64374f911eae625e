"""Gives the ranks that must draw alike one state of the random numbers, and checks their draws."""

from collections.abc import Sequence
from typing import Any, TypeVar

from gatherlib import engine
from gatherlib.errors import GatherError, by_rank
from gatherlib.groups import Group
from gatherlib.loading import randomness, samplers, skipping
from gatherlib.loading.options import Replay
from gatherlib.loading.randomness import SharedRandom

T = TypeVar("T")


def from_first(groups: Sequence[Group], where: str, value: T) -> T:
    """The value of the rank that comes first in all of `groups`."""
    for group in groups:
        values: list[Any] = engine.share(group, where, None if group.rank else value)
        value = values[0]
    return value


def shared_random(loader: Any, groups: Sequence[Group], replay: Replay | None) -> SharedRandom:
    """The first rank's random numbers, or those that `replay` has."""
    sources = samplers.generators_of(loader) if groups or replay else []
    states = randomness.states_of(sources)
    if replay:
        skipping.check_generators(replay, sources)
        states[: len(replay.random)] = replay.random
    states = from_first(groups, f"sharing the states of {len(sources)} generators", states)
    if replay:  # The loader's own generators go on from the replayed pass.
        own = slice(randomness.GLOBAL_SOURCES, len(replay.random))
        for source, state in zip(sources[own], states[own], strict=True):
            source.set(state)
    return SharedRandom(sources, states)


def check_same(draws: list[str], advice: str) -> str:
    if len(set(draws)) > 1:
        found = by_rank(enumerate(draws))
        raise GatherError(f"The ranks have drawn different batches:{found}\n{advice}")
    return draws[0]
