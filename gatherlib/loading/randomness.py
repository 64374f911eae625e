"""Lets all ranks draw rank 0's random numbers for a while, and leaves their own as they were."""

import base64
import json
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch


class Source(NamedTuple):
    """A random number generator, with a state that can be sent and compared."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


GLOBAL_SOURCES = 3


def sources_in(values: Iterable[Any]) -> list[Source]:
    """The global generators of torch, NumPy and `random`, then any others among `values`."""
    found = {id(value): value for value in (torch.default_generator, np.random, random, *values)}
    return [source for source in map(_as_source, found.values()) if source]


def draw_seed(generator: torch.Generator | None = None) -> int:
    """The draw with which DataLoader seeds its workers, and RandomSampler its shuffle."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def states_of(sources: list[Source]) -> list[Any]:
    return [source.get() for source in sources]


def to_text(states: list[Any]) -> str:
    """States as text that is safe to load: base64 of compressed JSON."""
    text = json.dumps(states, default=lambda raw: {"hex": raw.hex()})
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def from_text(text: str) -> list[Any]:
    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(restored, value))
        if isinstance(value, dict) and "hex" in value:
            return bytearray.fromhex(value["hex"])
        return {k: restored(v) for k, v in value.items()} if isinstance(value, dict) else value

    return list(restored(json.loads(zlib.decompress(base64.b64decode(text)))))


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
        self._sources, self.states = sources, states

    @contextmanager
    def drawing(self) -> Iterator[None]:
        borrowed = [
            (source, own, shared)
            for source, own, shared in zip(
                self._sources, states_of(self._sources), self.states, strict=True
            )
            if own != shared
        ]
        for source, _, shared in borrowed:
            source.set(shared)
        try:
            yield
        finally:
            self.states = states_of(self._sources)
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
    if value is np.random or isinstance(value, np.random.RandomState):
        return Source(
            lambda: _without_arrays(value.get_state(legacy=False)),
            lambda state: value.set_state(_with_arrays(state)),
        )
    if isinstance(value, np.random.Generator):
        return Source(
            lambda: _without_arrays(value.bit_generator.state),
            lambda state: setattr(value.bit_generator, "state", _with_arrays(state)),
        )
    return None


def _without_arrays(state: Any) -> Any:
    """NumPy's states hold arrays, which `==` cannot compare."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    # A list, because NumPy reads a state item by item, which is slow for an array.
    return np.frombuffer(state[1], state[0]).tolist() if isinstance(state, tuple) else state
