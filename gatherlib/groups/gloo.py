"""Host data over Gloo."""

import atexit
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from gatherlib.groups import waiting
from gatherlib.groups.base import TAG, Buffer, Group, Transfers, as_tensor

_SLICE = timedelta(seconds=0.1)
_GRACE_SECONDS = 0.5


class GlooLink:
    def __init__(self, group: Group, process_group: Callable[[], dist.ProcessGroup]) -> None:
        self._group, self._process_group = group, process_group
        self._others = [rank for rank in range(group.size) if rank != group.rank]
        self._last_collective: Any = None
        self._probes: dict[int, Any] = {}

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        frames = bytearray(len(frame) * self._group.size)
        into, copies = as_tensor(frames), as_tensor(frame * self._group.size)
        # Gloo's all-to-all is one hop, where its all-gather is a ring of `size - 1` hops. It also
        # writes each frame as it comes, so the slots that are still 0 show who is awaited.
        work = dist.all_to_all_single(into, copies, group=self._process_group(), async_op=True)
        # If Gloo's thread drops the last reference to a tensor while Python is shutting down,
        # the process aborts. So we hold the latest collective.
        # https://github.com/pytorch/pytorch/pull/179291
        self._last_collective = work

        def awaited() -> Iterator[int]:
            return (rank for rank in self._others if not frames[rank * len(frame)])

        waiting.wait(self._group, lambda: self._finishes(work), awaited, self._disconnect, timeout)
        return frames

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        group = self._process_group()
        limit = () if timeout is None else (timedelta(seconds=timeout),)

        # Gloo's sends cannot be polled: a wait that times out closes the connections.
        # https://github.com/pytorch/gloo/pull/324
        def finished() -> bool:
            works: list[tuple[int, Any]] = []
            try:
                for peer, block in receives:
                    works.append((peer, dist.irecv(as_tensor(block), None, group, TAG, peer)))
                for peer, block in sends:
                    works.append((peer, dist.isend(as_tensor(block), None, group, TAG, peer)))
                for peer, work in works:  # noqa: B007
                    work.wait(*limit)
            except RuntimeError as error:
                raise waiting.Lost(error, [peer]) from error
            return True

        waiting.wait(self._group, finished, tuple, self._disconnect, timeout)

    def _finishes(self, work: Any) -> bool:
        try:
            return bool(work.wait(_SLICE))
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            return bool(work.wait())  # It may have succeeded just after the slice ran out.
        except RuntimeError as error:
            self._probe()
            closed = [rank for rank in self._others if rank not in self._probes]
            if self._probes:  # Let them see who went first, before this rank disconnects too.
                time.sleep(_GRACE_SECONDS)
            # If all are closed, this rank's own timeout may have done that.
            is_telling = self._probes or len(closed) == 1
            raise waiting.Lost(error, closed if is_telling else ()) from error

    def _disconnect(self) -> None:
        """End the pending operation, which would block this process's exit, and tell the others."""
        self._probe()
        # Gloo has no abort, but it closes every connection when a receive times out.
        for work in self._probes.values():
            with suppress(RuntimeError):  # That timeout
                work.wait(timedelta(milliseconds=1))

    def _probe(self) -> None:
        """Start a receive that nothing will answer, from each rank that is still connected."""
        for peer in set(self._others) - self._probes.keys():
            with suppress(RuntimeError):  # The connection is closed.
                byte, group = as_tensor(bytearray(1)), self._process_group()
                self._probes[peer] = dist.irecv(byte, None, group, TAG + 1, peer)


@atexit.register
def _let_gloo_finish() -> None:
    """Gloo's threads need the GIL to let go of a finished collective, the user's own too."""
    if dist.is_initialized():
        time.sleep(0.05)
