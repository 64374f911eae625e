"""A clean part of the store for each attempt under `torchrun --max-restarts`.

The store outlives a restart, and Gloo would dial the addresses that dead ranks left in it:
https://github.com/pytorch/pytorch/issues/135712
"""

import time
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed

dist: Any = torch.distributed  # Its stubs leave out the stores.

_POLL_SECONDS = 0.01


def fresh_store(rank: int, size: int, timeout: timedelta) -> Any:
    """The restart count differs between hosts, so the ranks agree on a name instead."""
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    lobby, name = dist.PrefixStore("gatherlib/lobby", store), uuid.uuid4().hex
    if rank:
        lobby.set(f"asks/{rank}", name)
        name = lobby.get(f"answer/{name}").decode()
        lobby.set(f"{name}/{rank}", "")
    else:
        # A question may be from an earlier attempt. Answer again until its rank confirms.
        waiting, deadline = list(range(1, size)), time.monotonic() + timeout.total_seconds()
        while waiting := [peer for peer in waiting if not lobby.check([f"{name}/{peer}"])]:
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {waiting[0]} has not come")
            for peer in waiting:
                lobby.set(f"answer/{lobby.get(f'asks/{peer}').decode()}", name)
            time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(name, store)
