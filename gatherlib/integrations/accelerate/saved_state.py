"""The state of a stateful loader in a pass that gatherlib deals: Accelerate loader state 1."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.resume import Resume, from_position
from gatherlib.loading.sources import random_state, samplers
from gatherlib.loading.sources.random_state import GLOBAL_RNGS

FORMAT = 1


def save(
    prepared: PreparedLoader[Any], epoch: int, position: Mapping[str, Any] | None
) -> dict[str, Any]:
    generators = random_state.to_text(random_state.states_of(_own_generators(prepared)))
    return {"format": FORMAT, "epoch": epoch, "position": position, "generators": generators}


def load(prepared: PreparedLoader[Any], state: Mapping[str, Any]) -> tuple[int, Any]:
    """Restore the loader's generators, and return the epoch and the position."""
    random_state.set_states(_own_generators(prepared), random_state.from_text(state["generators"]))
    return state["epoch"], state["position"]


def is_within_a_pass(theirs: Mapping[str, Any]) -> bool:
    """Whether a state of Accelerate's own was saved in the middle of a pass."""
    return not theirs.get("_iterator_finished", True) and theirs.get("_num_yielded", 1) > 0


def is_of_a_part(position: Mapping[str, Any]) -> bool:
    """Whether it was saved in a Hugging Face stream that Accelerate has split by its files."""
    return bool(position["seat"].startswith("rank"))


@contextmanager
def resuming(
    prepared: PreparedLoader[Any], position: Mapping[str, Any] | None, is_recut: bool
) -> Iterator[None]:
    """Make the pass that starts in the block one that can be saved, and go on from `position`."""
    resume = from_position(position, prepared.resumable_by) if position else Resume()
    # Where Accelerate cuts batches anew, a state may hold the fingerprint of its cut.
    prepared.next_resume = replace(resume, pass_fingerprint=None) if is_recut else resume
    # A state with only the global generators is of a shuffle that drew from those.
    sampler = samplers.sampler_of(prepared.original)
    generator = getattr(sampler, "generator", None) if len(resume.random) == GLOBAL_RNGS else None
    if generator is not None:
        sampler.generator = None
    try:
        yield
    finally:
        if generator is not None:
            sampler.generator = generator


def _own_generators(prepared: PreparedLoader[Any]) -> list[random_state.Rng]:
    return samplers.generators_of(prepared.original)[GLOBAL_RNGS:]
