"""Host data over Gloo."""

import atexit
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from gatherlib.groups import waiting
from gatherlib.groups.base import TAG, Buffer, Group, Transfers, as_tensor
from gatherlib.groups.meeting import Meeting

_SLICE = timedelta(seconds=0.1)
_GRACE_SECONDS = 0.5
_DIALLING = timedelta(seconds=20)
_NO_LIMIT = timedelta(days=20)

_log = logging.getLogger("gatherlib")


class GlooLink:
    def __init__(self, group: Group, process_group: Callable[[], Any]) -> None:
        self._group, self._process_group = group, process_group
        self._others = [rank for rank in range(group.size) if rank != group.rank]
        self._last_collective: Any = None
        self._probes: list[Any] = []

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        frames = bytearray(len(frame) * self._group.size)
        into, copies = as_tensor(frames), as_tensor(frame * self._group.size)
        # Gloo's all-to-all is one hop, where its all-gather is a ring of `size - 1` hops. It also
        # writes each frame as it comes, so the slots that are still 0 show who is awaited.
        work = self._process_group().alltoall_base(into, copies, [], [])
        # If Gloo's thread drops the last reference to a tensor while Python is shutting down,
        # the process aborts. So we hold the latest collective.
        # https://github.com/pytorch/pytorch/pull/179291
        self._last_collective = work

        def awaited() -> Iterator[int]:
            return (rank for rank in self._others if not frames[rank * len(frame)])

        waiting.wait(self._group, lambda: self._finishes(work), awaited, self.disconnect, timeout)
        return frames

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        group = self._process_group()
        current: list[int] = []

        def run() -> None:
            works = []
            for start, transfers in ((group.recv, receives), (group.send, sends)):
                for peer, block in transfers:
                    current[:] = [peer]
                    works.append((peer, start([as_tensor(block)], peer, TAG)))
            for peer, work in works:
                current[:] = [peer]
                work.wait()

        def probe() -> None:
            # Gloo does not end a receive whose sender dies in the middle of it. A new one shows it.
            if closed := [peer for peer in current if not self._probe(peer)]:
                raise waiting.Lost("its connection is closed", closed)

        # Gloo's sends cannot be polled, and a wait that times out closes the connections:
        # https://github.com/pytorch/gloo/pull/324
        waiting.in_thread(self._group, run, self.disconnect, timeout, lambda: current, probe)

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

    def disconnect(self) -> None:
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
            byte = as_tensor(bytearray(1))
            self._probes.append(self._process_group().recv([byte], peer, TAG + 1))
        except RuntimeError:
            return False
        return True


def connect(group: Group, meeting: Meeting, timeout: float | None) -> GlooLink | None:
    """Return a link of the group's own, or None on every rank if one of them cannot have it."""

    def dial() -> Any:
        try:
            store = PrefixStore("gloo", meeting.store)
            gloo: Any = dist.ProcessGroupGloo(store, group.rank, group.size, _DIALLING)
        except (AttributeError, RuntimeError) as error:  # This torch has no Gloo, or no route.
            _log.warning(
                "Rank %d cannot open a Gloo connection, so host data goes through the device. To "
                "name the network interface, set GLOO_SOCKET_IFNAME. (%s)",
                group.rank,
                error,
            )
            return None
        gloo.set_timeout(_NO_LIMIT)
        return gloo

    gloo = waiting.in_thread(group, dial, lambda: None, timeout)
    has_failed = "no" in meeting.share("no" if gloo is None else "yes", timeout)
    return None if has_failed else GlooLink(group, lambda: gloo)


@atexit.register
def _let_gloo_finish() -> None:
    """Gloo's threads need the GIL to let go of a finished collective, the user's own too."""
    if dist.is_initialized():
        time.sleep(0.05)
