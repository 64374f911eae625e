"""A group over a torch.distributed process group."""

import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gatherlib.errors import GatherError
from gatherlib.groups.base import Buffer, Group, Transfers

# Keeps our messages apart from the user's own sends, which have tag 0 by default.
_TAG = 0x6A7


class TorchGroup(Group):
    def __init__(self, process_group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(process_group.rank(), process_group.size(), device)
        # Weak, so that `destroy_process_group` really closes the connections.
        self._process_group = weakref.ref(process_group)
        self._failure: str | None = None
        self._last_works: list[Any] = []

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        # Gloo's all-to-all is one hop, where its all-gather is a ring of `size - 1` hops.
        frames = bytearray(len(frame) * self.size)
        into, copies = _as_tensor(frames), _as_tensor(frame * self.size)
        self._run(
            lambda group: [dist.all_to_all_single(into, copies, group=group, async_op=True)],
            timeout,
        )
        return frames

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        def start(group: dist.ProcessGroup) -> list[Any]:
            return [
                dist.irecv(_as_tensor(buffer), group=group, tag=_TAG, group_src=peer)
                for peer, buffer in receives
            ] + [
                dist.isend(_as_tensor(buffer), group=group, tag=_TAG, group_dst=peer)
                for peer, buffer in sends
            ]

        self._run(start, timeout, keep=False)

    def _run(
        self,
        start: Callable[[dist.ProcessGroup], list[Any]],
        timeout: float | None,
        keep: bool = True,
    ) -> None:
        group = self._process_group()
        if group is None:
            raise GatherError(
                "This process group was destroyed. Gather before `destroy_process_group`, or "
                "prepare the loader again with a new group."
            )
        if self._failure:
            raise GatherError(f"This group failed earlier and cannot be used: {self._failure}")
        try:
            works = start(group)
            if keep:
                # If Gloo's thread drops the last reference to a tensor while Python is
                # shutting down, the process aborts. So we hold the latest collective.
                self._last_works = works
            for work in works:
                work.wait() if timeout is None else work.wait(timedelta(seconds=timeout))
        except RuntimeError as error:
            self._failure = str(error)
            raise GatherError(
                f"Rank {self.rank} could not reach the other ranks: one of them has stopped, or "
                f"did not make this call within the timeout. See their logs. ({error})"
            ) from error


def _as_tensor(buffer: Buffer) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
