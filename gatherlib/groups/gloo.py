"""Host data over Gloo."""

import atexit
import threading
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
_PROBE_SECONDS = 0.5


class GlooLink:
    def __init__(self, group: Group, process_group: Callable[[], dist.ProcessGroup]) -> None:
        self._group, self._process_group = group, process_group
        self._others = [rank for rank in range(group.size) if rank != group.rank]
        self._last_collective: Any = None
        self._probes: list[Any] = []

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
        peer, failures, done = -1, [], threading.Event()

        def run() -> None:
            nonlocal peer
            works: list[tuple[int, Any]] = []
            try:
                for peer, block in receives:
                    works.append((peer, dist.irecv(as_tensor(block), None, group, TAG, peer)))
                for peer, block in sends:
                    works.append((peer, dist.isend(as_tensor(block), None, group, TAG, peer)))
                for peer, work in works:  # noqa: B007
                    work.wait()
            except Exception as error:  # Raised by `finished`
                failures.append(error)
            done.set()

        def finished() -> bool:
            if done.wait(_PROBE_SECONDS):
                thread.join()
                if failures:
                    raise waiting.Lost(failures[0], [peer]) from failures[0]
                return True
            # Gloo does not end a receive whose sender dies in the middle of it. A new one shows it.
            if peer >= 0 and not self._probe(peer):
                raise waiting.Lost("its connection is closed", [peer])
            return False

        # Gloo's sends cannot be polled, and a wait that times out closes the connections. So a
        # thread waits, and this one can log and be interrupted.
        # https://github.com/pytorch/gloo/pull/324
        thread = threading.Thread(target=run, name="gatherlib transfer", daemon=True)
        thread.start()
        waiting.wait(self._group, finished, lambda: [peer], self._disconnect, timeout)

    def _finishes(self, work: Any) -> bool:
        try:
            return bool(work.wait(_SLICE))
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            return bool(work.wait())  # It may have succeeded just after the slice ran out.
        except RuntimeError as error:
            closed = [rank for rank in self._others if not self._probe(rank)]
            is_connected = len(closed) < len(self._others)
            if is_connected:  # Let them see who went first, before this rank disconnects too.
                time.sleep(_GRACE_SECONDS)
            # If all are closed, this rank's own timeout may have done that.
            is_telling = is_connected or len(closed) == 1
            raise waiting.Lost(error, closed if is_telling else ()) from error

    def _disconnect(self) -> None:
        """End the pending operation, which would block this process's exit, and tell the others."""
        for peer in self._others:
            self._probe(peer)
        # Gloo has no abort, but it closes every connection when a receive times out.
        for work in self._probes:
            with suppress(RuntimeError):  # That timeout
                work.wait(timedelta(milliseconds=1))

    def _probe(self, peer: int) -> bool:
        """Start a receive that nothing will answer. Returns whether `peer` is still connected."""
        try:
            byte, group = as_tensor(bytearray(1)), self._process_group()
            self._probes.append(dist.irecv(byte, None, group, TAG + 1, peer))
        except RuntimeError:
            return False
        return True


@atexit.register
def _let_gloo_finish() -> None:
    """Gloo's threads need the GIL to let go of a finished collective, the user's own too."""
    if dist.is_initialized():
        time.sleep(0.05)
