"""Brings each rank's record to rank 0, whatever the script has done with its process group."""

import os
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed

from gatherlib.errors import RankLostError, name_ranks
from gatherlib.gathering import gather
from gatherlib.groups.launchers import current_launch, meeting_point

dist: Any = torch.distributed  # Its stubs leave out the stores.

_CHUNK_BYTES = 4 << 20  # A store refuses values over 8 MiB.
_FAILED = "failed"


class Collecting:
    """It uses the store of the script's process group, which outlives that group."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._joined: tuple[Any, int, int] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """If the script fails in the block, rank 0 is told not to wait."""
        originals = {x: x.destroy_process_group for x in (dist, dist.distributed_c10d)}

        def destroy(*args: Any, **kwargs: Any) -> None:
            self._keep_store()
            originals[dist](*args, **kwargs)

        for module in originals:
            module.destroy_process_group = destroy
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            self._keep_store()
            for module, original in originals.items():
                module.destroy_process_group = original
            if has_failed and self._joined:
                self._joined[0].set(_FAILED, str(self._joined[1]))

    def on_first_rank(self, record: Any) -> list[Any] | None:
        """Return all ranks' records on rank 0. Raises RankLostError if a rank failed or is late."""
        launch = current_launch(is_strict=False)
        if self._joined is None and launch and launch.size > 1:
            if not (place := meeting_point(launch)):  # MPI alone
                return gather([record], dst=0, timeout=self._timeout)  # type: ignore[no-any-return]
            os.environ.update(MASTER_ADDR=place[0], MASTER_PORT=place[1])
            limit = timedelta(seconds=self._timeout)
            self._join(*next(dist.rendezvous("env://", launch.rank, launch.size, timeout=limit)))
        if self._joined is None:
            return [record]
        store, rank, size = self._joined
        raw = pickle.dumps(record)
        starts = range(0, len(raw), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            store.set(f"{rank}/{number}", raw[start : start + _CHUNK_BYTES])
        store.set(str(rank), str(len(starts)))
        if rank:
            return None
        self._wait_for_all(store, size)
        chunks = (
            [store.get(f"{r}/{n}") for n in range(int(store.get(str(r))))] for r in range(size)
        )
        return [pickle.loads(b"".join(parts)) for parts in chunks]

    def _wait_for_all(self, store: Any, size: int) -> None:
        deadline, awaited = time.monotonic() + self._timeout, list(range(size))
        while awaited := [rank for rank in awaited if not store.check([str(rank)])]:
            if store.check([_FAILED]):
                raise RankLostError(
                    f"The script failed on rank {int(store.get(_FAILED))}, so there is no audit."
                )
            if time.monotonic() > deadline:
                raise RankLostError(
                    f"The script has not ended on {name_ranks(awaited)}. Raise --timeout."
                )
            time.sleep(0.05)

    def _keep_store(self) -> None:
        if dist.is_initialized() and self._joined is None:
            self._join(dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size())

    def _join(self, store: Any, rank: int, size: int) -> None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self._joined = dist.PrefixStore(f"gatherlib/audit{attempt}", store), rank, size
