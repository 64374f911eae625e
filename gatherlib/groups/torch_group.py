"""A group over a torch.distributed process group, on Gloo, NCCL or both."""

import atexit
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gatherlib import settings
from gatherlib.errors import GatherError
from gatherlib.groups import waiting
from gatherlib.groups.base import Block, Buffer, Group, Transfers

# Keeps our messages apart from the user's own sends, which have tag 0 by default.
_TAG = 0x6A7
_GRACE_SECONDS = 0.5
_SLICE = timedelta(seconds=0.1)


@atexit.register
def _let_gloo_finish() -> None:
    """Gloo's threads need the GIL to let go of a finished collective, the user's own too."""
    if dist.is_initialized():
        time.sleep(0.05)


class TorchGroup(Group):
    """Host data goes over Gloo if the group has it, and otherwise by way of the GPU."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        super().__init__(process_group.rank(), process_group.size())
        # Weak, so that `destroy_process_group` really closes the connections.
        self._process_group = weakref.ref(process_group)
        backends = backends_of(process_group)
        self.backend = "+".join(dict.fromkeys(backends.values()))
        self._has_host_link = "cpu" in backends
        if backends.get("cuda") == "nccl" and torch.cuda.is_available():
            self.direct_device = self.device
        if not self._has_host_link:
            if self.direct_device is None:
                raise GatherError(f"gatherlib runs on Gloo, NCCL and MPI, not on {self.backend}.")
            self.largest_message = max(settings.staging_bytes() // self.size, 1)
        self._devices_connected = not self._has_host_link
        self._last_collective: Any = None
        self._open_probes: dict[int, Any] = {}

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        group, length = self._usable(), len(frame)
        frames = bytearray(length * self.size)
        into = _as_tensor(frames)
        if not self._has_host_link:
            mine = _as_tensor(frame).to(self.direct_device)
            landing = mine.new_empty(len(frames))
            work = dist.all_gather(list(landing.chunk(self.size)), mine, group, async_op=True)
            self._wait_on_host(work, timeout)
            into.copy_(landing)
            return frames
        # Gloo's all-to-all is one hop, where its all-gather is a ring of `size - 1` hops. It also
        # writes each frame as it comes, so the slots that are still 0 show who is awaited.
        work = dist.all_to_all_single(
            into, _as_tensor(frame * self.size), group=group, async_op=True
        )
        # If Gloo's thread drops the last reference to a tensor while Python is shutting down,
        # the process aborts. So we hold the latest collective.
        self._last_collective = work
        self._wait(
            lambda: self._finishes(work),
            lambda: (r for r in range(self.size) if r != self.rank and not frames[r * length]),
            timeout,
        )
        return frames

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        if not (sends or receives):
            return
        if isinstance([*sends, *receives][0][1], torch.Tensor):
            for work in self._start_on_device(sends, receives):
                work.wait()  # On NCCL this makes the CUDA stream wait, not the host.
        elif self._has_host_link:
            self._transfer_on_host(sends, receives, timeout)
        else:
            self._transfer_by_device(sends, receives, timeout)

    def store(self) -> Any:
        return self._usable().get_group_store()

    def connect_devices(self, timeout: float | None) -> None:
        # NCCL's first operation on a group must involve all of its ranks.
        if not self._devices_connected:
            dist.all_reduce(torch.zeros(1, device=self.direct_device), group=self._usable())
            self._devices_connected = True

    def _transfer_on_host(
        self, sends: Transfers, receives: Transfers, timeout: float | None
    ) -> None:
        group = self._usable()
        limit = () if timeout is None else (timedelta(seconds=timeout),)
        peer = self.rank

        # Gloo's sends cannot be polled: a wait that times out closes the connections.
        def finished() -> bool:
            nonlocal peer
            try:
                works: list[tuple[int, Any]] = []
                for peer, block in receives:
                    works.append((peer, dist.irecv(_as_tensor(block), None, group, _TAG, peer)))
                for peer, block in sends:
                    works.append((peer, dist.isend(_as_tensor(block), None, group, _TAG, peer)))
                for peer, work in works:  # noqa: B007
                    work.wait(*limit)
            except RuntimeError as error:
                raise waiting.Lost(error) from error
            return True

        self._wait(finished, lambda: [peer], timeout)

    def _transfer_by_device(
        self, sends: Transfers, receives: Transfers, timeout: float | None
    ) -> None:
        device = self.direct_device
        unique = {id(block): block for _, block in sends}
        staged = {key: _as_tensor(block).to(device) for key, block in unique.items()}
        landings = [
            (peer, torch.empty(len(block), dtype=torch.uint8, device=device))
            for peer, block in receives
        ]
        for work in self._start_on_device([(p, staged[id(block)]) for p, block in sends], landings):
            self._wait_on_host(work, timeout)
        for (_, block), (_, landing) in zip(receives, landings, strict=True):
            _as_tensor(block).copy_(landing)

    def _start_on_device(self, sends: Transfers, receives: Transfers) -> list[Any]:
        group = self._usable()
        operations = [
            dist.P2POp(operation, _as_tensor(block), group=group, tag=_TAG, group_peer=peer)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, block in transfers
        ]
        return dist.batch_isend_irecv(operations)

    def _wait_on_host(self, work: Any, timeout: float | None) -> None:
        def finished() -> bool:
            time.sleep(0)
            # Only NCCL's operations can be polled. Gloo stands in for it in the tests.
            if work.is_completed() or "nccl" not in self.backend:
                try:
                    return bool(work.wait())
                except RuntimeError as error:
                    raise waiting.Lost(error) from error
            return False

        self._wait(finished, tuple, timeout)

    def _wait(
        self,
        finished: Callable[[], bool],
        awaited: Callable[[], Iterable[int]],
        timeout: float | None,
    ) -> None:
        waiting.wait(self, finished, awaited, self._disconnect, timeout)

    def _disconnect(self) -> None:
        """End the pending operation, which would block this process's exit, and tell the others."""
        group = self._process_group()
        if group is None or self.size == 1:
            return
        if not self._has_host_link:
            group.abort()
            return
        # Gloo has no abort, but it closes every connection when a receive times out.
        for work in self._probes().values():
            with suppress(RuntimeError):  # That timeout
                work.wait(timedelta(milliseconds=1))

    def _finishes(self, work: Any) -> bool:
        try:
            return bool(work.wait(_SLICE))
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            return bool(work.wait())  # It may have succeeded just after the slice ran out.
        except RuntimeError as error:
            others = set(range(self.size)) - {self.rank}
            closed = others - self._probes().keys()
            # Let the others see who went first, before this rank closes its connections too.
            time.sleep(_GRACE_SECONDS if closed != others else 0)
            raise waiting.Lost(
                error, closed if closed != others or self.size == 2 else ()
            ) from error

    def _probes(self) -> dict[int, Any]:
        """A receive that nothing will answer, from each rank whose connection is still open."""
        group = self._process_group()
        for peer in set(range(self.size)) - {self.rank} - self._open_probes.keys():
            with suppress(RuntimeError):  # The connection is closed.
                tensor = _as_tensor(bytearray(1))
                self._open_probes[peer] = dist.irecv(tensor, None, group, _TAG + 1, peer)
        return self._open_probes

    def _usable(self) -> dist.ProcessGroup:
        waiting.check_usable(self)
        group = self._process_group()
        if group is None:
            raise GatherError(
                "This process group was destroyed. Gather before `destroy_process_group`, or "
                "prepare the loader again with a new group."
            )
        return group


def backends_of(process_group: dist.ProcessGroup) -> dict[str, str]:
    """The back end for each type of device."""
    pairs = dist.get_backend_config(process_group).split(",")
    return dict(pair.split(":") for pair in pairs)


def _as_tensor(block: Block) -> torch.Tensor:
    if isinstance(block, torch.Tensor):
        return block
    return torch.frombuffer(block, dtype=torch.uint8)
