"""A group over an mpi4py communicator. Importing this module initializes MPI."""

import atexit
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from mpi4py import MPI

from gatherlib.errors import ArgumentError, not_a_member
from gatherlib.groups import waiting
from gatherlib.groups.base import Buffer, Group, Transfers

_DATA, _NOTE = 0, 1  # Tags
_DEFAULT_TIMEOUT = 1800.0  # MPI has none. This is Gloo's.
_SPIN_SECONDS = 0.002
_NOTE_AFTER_SECONDS = 0.05
_GOODBYE_SECONDS = 10.0

_KEY = MPI.Comm.Create_keyval()
_groups: list["MpiGroup"] = []


def adopt(communicator: Any) -> Group:
    """The one Group of a communicator."""
    if not communicator:
        raise not_a_member()
    if communicator.Is_inter():
        raise ArgumentError("`group` is an intercommunicator. Pass `group.Merge()` instead.")
    if communicator.Get_attr(_KEY) is None:
        communicator.Set_attr(_KEY, MpiGroup(communicator))
    group: Group = communicator.Get_attr(_KEY)
    return group


class MpiGroup(Group):
    """MPI does not say who is late, so a rank that has to wait sends the others a note."""

    backend = "mpi"

    def __init__(self, communicator: MPI.Intracomm) -> None:
        super().__init__(communicator.rank, communicator.size)
        self._original = communicator
        self._comm: MPI.Intracomm | None = None
        self._calls = 0
        self._reached: dict[int, int] = {}  # The latest call that each rank has reported
        self._gone: set[int] = set()
        self._announced: dict[int, str | None] = {}
        self._in_flight: list[Any] = []
        self._others = [rank for rank in range(self.size) if rank != self.rank]

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        comm = self._connected(timeout)
        frames = bytearray(len(frame) * self.size)
        self._calls += 1
        self._wait([comm.Iallgather(frame, frames)], self._silent, timeout)
        return frames

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        comm: Any = self._connected(timeout)
        requests = [comm.Irecv(block, peer, _DATA) for peer, block in receives]
        requests += [comm.Isend(block, peer, _DATA) for peer, block in sends]
        peers = [peer for peer, _ in (*receives, *sends)]

        def awaited() -> Iterable[int]:
            return (p for p, request in zip(peers, requests, strict=True) if not request.Test())

        self._wait(requests, awaited, timeout)

    def disconnect(self) -> None:
        self._tell(is_leaving=True)

    def announce(self, text: str | None) -> None:
        self._announced[self.rank] = text
        self._tell(is_leaving=False)

    def announcement(self) -> str | None:
        return next(filter(None, self._announced.values()), None)

    def _connected(self, timeout: float | None) -> MPI.Intracomm:
        """A copy of the communicator, so that our messages and the user's cannot meet."""
        waiting.check_usable(self)
        if self._comm is None:
            _groups.append(self)
            comm, request = self._original.Idup()
            self._wait([request], tuple, timeout)
            self._comm = comm
        return self._comm

    def _wait(
        self, requests: list[Any], awaited: Callable[[], Iterable[int]], timeout: float | None
    ) -> None:
        started = time.monotonic()
        while time.monotonic() - started < _SPIN_SECONDS:
            if MPI.Request.Testall(requests):
                return
            os.sched_yield()
        has_told = False

        def finished() -> bool:
            nonlocal has_told
            if time.monotonic() - started > _NOTE_AFTER_SECONDS:
                if not has_told:
                    has_told = True
                    self._tell(is_leaving=False)
                self._read_notes()
                if gone := self._gone and self._gone.intersection(awaited()):
                    raise waiting.Lost("it has left the job", gone)
                time.sleep(1e-5)
            os.sched_yield()
            return MPI.Request.Testall(requests)

        def give_up() -> None:
            self._in_flight += requests  # MPI may still write to their buffers.

        waiting.wait(self, finished, awaited, give_up, timeout or _DEFAULT_TIMEOUT)

    def _silent(self) -> list[int]:
        """The ranks that are not known to have reached this call."""
        return [rank for rank in self._others if self._reached.get(rank, 0) < self._calls]

    def _tell(self, is_leaving: bool) -> None:
        if self._comm is not None:
            note = (self._calls, is_leaving, self._announced.get(self.rank))
            self._in_flight = [request for request in self._in_flight if not request.Test()]
            self._in_flight += [self._comm.isend(note, rank, _NOTE) for rank in self._others]

    def _read_notes(self) -> None:
        status = MPI.Status()
        while self._comm and (message := self._comm.improbe(MPI.ANY_SOURCE, _NOTE, status)):
            self._reached[status.source], is_leaving, self._announced[status.source] = (
                message.recv()
            )
            if is_leaving:
                self._gone.add(status.source)


@atexit.register
def _leave() -> None:
    """Tell ranks that still wait for this one. They would wait on while it sits in MPI_Finalize."""
    if MPI.Is_finalized():
        return
    for group in _groups:
        group._tell(is_leaving=True)
    has_failed = any(group.state.failure for group in _groups)
    deadline = time.monotonic() + _GOODBYE_SECONDS
    while time.monotonic() < deadline:
        for group in _groups:
            group._read_notes()
        if all(len(group._gone) == group.size - 1 for group in _groups):
            return
        time.sleep(0.001)
    if has_failed:  # A rank is stuck, and MPI_Finalize would wait for it for ever.
        MPI.COMM_WORLD.Abort(1)
