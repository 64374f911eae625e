"""Lets each rank take the next batch when it is free, by a counter in the job's store."""

import uuid
from collections.abc import Callable, Iterator

from gatherlib.errors import GatherError
from gatherlib.groups import Group
from gatherlib.loading.dealing import Turn


def check_possible(group: Group, sharded: bool) -> None:
    if sharded:
        problem = "every rank to have all the data, so it does not go with sharded=True"
    elif group.peers:
        problem = "a model without collectives, but the mesh is model-parallel"
    elif group.store() is None:
        problem = "torch.distributed's store. Under MPI, set MASTER_ADDR and MASTER_PORT"
    else:
        return
    raise GatherError(f"balance=True needs {problem}.")


def new_token() -> str:
    """A name for one pass's counter. The store outlives a restart, so a number would not do."""
    return uuid.uuid4().hex


def claimer(group: Group, token: str) -> Callable[[Iterator[Turn]], Iterator[Turn]]:
    """A filter for the turns of a whole pass. It passes those that this rank wins, and the last."""
    store, key = group.store(), f"gatherlib/{token}"

    def add_one(name: str) -> int:
        try:
            return int(store.add(name, 1))
        except RuntimeError as error:
            raise GatherError(
                f"Rank {group.rank} cannot reach the job's store, which balance=True needs. Has "
                f"the rank or launcher that hosts it ended? ({error})"
            ) from error

    def claim(turns: Iterator[Turn]) -> Iterator[Turn]:
        won = -1
        for turn in turns:
            if won < turn.number:
                won = add_one(key) - 1
            if won == turn.number or turn.last:
                yield turn._replace(idle=won != turn.number, round_rows=None)
        if add_one(f"{key}/finished") == group.size:
            store.delete_key(key)
            store.delete_key(f"{key}/finished")

    return claim
