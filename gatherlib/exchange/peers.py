"""Checks that model-parallel peers, which are counted once, hold the same results."""

from collections.abc import Callable
from typing import Any, TypeVar

from gatherlib.errors import RankMismatchError
from gatherlib.exchange import engine
from gatherlib.exchange.headers import Call
from gatherlib.groups import Group
from gatherlib.payload.summary import Summary
from gatherlib.payload.tree import show

T = TypeVar("T")


def checked(
    group: Group, call: Call, make: Callable[[], T], summarize: Callable[[], Summary]
) -> Callable[[], T]:
    """Return `make`, changed to raise RankMismatchError on all peers if their summaries differ."""
    peers = group.peers
    if peers is None:
        return make

    def make_and_compare() -> T:
        made: list[T] = []

        def own() -> dict[Any, Any]:
            made.append(make())
            return dict(summarize())

        first, *others = map(
            Summary, engine.share_result(peers, Call(call.where, timeout=call.timeout), own)
        )
        for other in others:
            if (path := first.difference(other)) is not None:
                raise RankMismatchError(
                    f"The model-parallel peers of a rank have different values for {show(path)}, "
                    "and are counted once. Combine their parts first, as with an all-reduce or "
                    "`full_tensor()`. If each is to get a result of its own, prepare the loader "
                    "with the process group of the mesh's data dimension."
                )
        return made[0]

    return make_and_compare
