"""A place within a pass, as plain values that JSON and `torch.load` accept."""

from collections.abc import Mapping
from typing import Any

from gatherlib.errors import GatherError
from gatherlib.loading import randomness, samplers
from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.options import Replay
from gatherlib.loading.steps import Step


def after(step: Step) -> dict[str, Any]:
    """The position that follows `step`, in a pass that was started with a `Replay`."""
    loader = step.origin.loader()
    assert loader is not None
    return {
        "seat": _seat(loader),
        "steps": step.number + 1,
        "order": step.order,
        "random": randomness.to_text(step.origin.random_at_start),
    }


def replay_of(saved: Mapping[str, Any], loader: PreparedLoader[Any]) -> Replay:
    if saved["seat"] != _seat(loader):
        raise GatherError(
            f"The position was saved for {saved['seat']}, but this is {_seat(loader)}. Resume on "
            "the same ranks. With sharded data, each rank saves and loads its own."
        )
    return Replay(randomness.from_text(saved["random"]), saved["steps"], saved["order"])


def own_generators(loader: PreparedLoader[Any]) -> str:
    """The states of the generators that the loader holds, which decide its later passes."""
    return randomness.to_text(randomness.states_of(_own(loader)))


def restore_own_generators(loader: PreparedLoader[Any], saved: str) -> None:
    for source, state in zip(_own(loader), randomness.from_text(saved), strict=False):
        source.set(state)


def _own(loader: PreparedLoader[Any]) -> list[randomness.Source]:
    return samplers.generators_of(loader.original)[randomness.GLOBAL_SOURCES :]


def _seat(loader: PreparedLoader[Any]) -> str:
    ranks = f"a group of {loader.group.size}"
    return f"rank {loader.group.rank} of {ranks}" if loader.sharded else ranks
