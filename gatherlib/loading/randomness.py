"""Lets all ranks draw rank 0's random numbers for a while, and leaves their own as they were."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch


class Source(NamedTuple):
    """A random number generator, with a state that can be sent and compared."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def sources_in(values: Iterable[Any]) -> list[Source]:
    """The global generators of torch, NumPy and `random`, and any others among `values`."""
    found = {id(value): value for value in (torch.default_generator, np.random, random, *values)}
    return [source for source in map(_as_source, found.values()) if source]


def states_of(sources: list[Source]) -> list[Any]:
    return [source.get() for source in sources]


@contextmanager
def untouched(sources: list[Source]) -> Iterator[None]:
    """Undo whatever is drawn in the block."""
    states = states_of(sources)
    try:
        yield
    finally:
        for source, state in zip(sources, states, strict=True):
            source.set(state)


class SharedRandom:
    """One sequence of random numbers for all ranks, which goes on from block to block.

    A generator that is already in the shared state just advances, as it would in one process.
    So rank 0 sees what one process would, and ranks that were seeded alike stay alike.
    """

    def __init__(self, sources: list[Source], states: list[Any]) -> None:
        self._sources, self._states = sources, states

    @contextmanager
    def drawing(self) -> Iterator[None]:
        borrowed = [
            (source, own, shared)
            for source, own, shared in zip(
                self._sources, states_of(self._sources), self._states, strict=True
            )
            if own != shared
        ]
        for source, _, shared in borrowed:
            source.set(shared)
        try:
            yield
        finally:
            self._states = states_of(self._sources)
            for source, own, _ in borrowed:
                source.set(own)


def _as_source(value: Any) -> Source | None:
    if isinstance(value, torch.Generator):
        return Source(
            lambda: bytearray(value.get_state().numpy()),
            lambda state: value.set_state(torch.frombuffer(state, dtype=torch.uint8)),
        )
    if value is random or (
        isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    ):
        return Source(value.getstate, value.setstate)
    # NumPy's states hold arrays, which `==` cannot compare.
    if value is np.random or isinstance(value, np.random.RandomState):
        return Source(
            lambda: pickle.dumps(value.get_state(legacy=False)),
            lambda state: value.set_state(pickle.loads(state)),
        )
    if isinstance(value, np.random.Generator):
        return Source(
            lambda: pickle.dumps(value.bit_generator.state),
            lambda state: setattr(value.bit_generator, "state", pickle.loads(state)),
        )
    return None
