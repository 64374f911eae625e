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

from gatherlib.groups import devices
from gatherlib.loading.sources import numpy_state


class Rng(NamedTuple):
    """A random number generator, with a state that can be sent and compared."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


GLOBAL_RNGS = 3


def rngs_in(values: Iterable[Any]) -> list[Rng]:
    """The global generators of torch, NumPy and `random`, then any others among `values`."""
    found = {id(value): value for value in (torch.default_generator, np.random, random, *values)}
    return [rng for rng in map(_as_rng, found.values()) if rng]


def device_rng() -> Rng | None:
    """Return the generator of this rank's accelerator, if the script has started that."""
    device = devices.in_use()
    module: Any = torch.get_device_module(device) if device else None
    if not hasattr(module, "get_rng_state"):
        return None
    return Rng(
        lambda: bytearray(module.get_rng_state(device).numpy()),
        lambda state: module.set_rng_state(torch.frombuffer(state, dtype=torch.uint8), device),
    )


def seed_device(seed: int) -> None:
    """Seed the generator that `device_rng` returns."""
    torch.get_device_module(devices.own()).manual_seed(seed)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """The draw with which DataLoader seeds its workers, and RandomSampler its shuffle."""
    device = generator.device if generator else "cpu"
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def torch_state() -> bytearray:
    return bytearray(torch.default_generator.get_state().numpy())


def global_rngs() -> list[Rng]:
    """Return those that code draws from when it names none, with the device's if it is in use."""
    return [*rngs_in([]), *filter(None, [device_rng()])]


def draws(action: Callable[[], object]) -> bool:
    """Run `action`, and return whether it has drawn from a global generator."""
    rngs = global_rngs()
    before = states_of(rngs)
    action()
    return states_of(rngs) != before


def states_of(rngs: list[Rng]) -> list[Any]:
    return [rng.get() for rng in rngs]


def set_states(rngs: list[Rng], states: list[Any]) -> None:
    for rng, state in zip(rngs, states, strict=False):
        rng.set(state)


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
def untouched(rngs: list[Rng]) -> Iterator[None]:
    """Undo whatever is drawn in the block."""
    states = states_of(rngs)
    try:
        yield
    finally:
        set_states(rngs, states)


class SharedRandom:
    """One sequence of random numbers for all ranks, which goes on from block to block.

    A generator that is already in the shared state just advances, as it would in one process.
    So rank 0 sees what one process would, and ranks that were seeded alike stay alike.
    """

    def __init__(self, rngs: list[Rng], states: list[Any], device_state: Any = None) -> None:
        device = device_rng() if device_state else None
        self._rngs, self._states = (
            [*rngs, *filter(None, [device])],
            states + [device_state] * bool(device),
        )
        self._on_host = len(rngs)

    @property
    def states(self) -> list[Any]:
        """Those on the host. A device's is not saved, since the next run may have none."""
        return self._states[: self._on_host]

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """In this block, the generators give the shared sequence."""
        states = zip(self._rngs, states_of(self._rngs), self._states, strict=True)
        borrowed = [(rng, own, shared) for rng, own, shared in states if own != shared]
        for rng, _, shared in borrowed:
            rng.set(shared)
        try:
            yield
        finally:
            self._states = states_of(self._rngs)
            for rng, own, _ in borrowed:
                rng.set(own)


def _as_rng(value: Any) -> Rng | None:
    if isinstance(value, torch.Generator):
        return Rng(
            lambda: bytearray(value.get_state().numpy()),
            lambda state: value.set_state(torch.frombuffer(state, dtype=torch.uint8)),
        )
    if value is random or (
        isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    ):
        return Rng(value.getstate, value.setstate)
    if value is np.random:
        return Rng(numpy_state.get_global, numpy_state.set_global)
    if isinstance(value, np.random.RandomState):
        return Rng(
            lambda: numpy_state.without_arrays(value.get_state(legacy=False)),
            lambda state: value.set_state(numpy_state.with_arrays(state)),
        )
    if isinstance(value, np.random.Generator):
        return Rng(
            lambda: numpy_state.without_arrays(value.bit_generator.state),
            lambda state: setattr(value.bit_generator, "state", numpy_state.with_arrays(state)),
        )
    return None
