"""Tensors from device to device over NCCL, and host data by way of the device."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gatherlib.groups import waiting
from gatherlib.groups.base import TAG, Buffer, Group, Transfers, as_tensor


class NcclLink:
    def __init__(
        self, group: Group, process_group: Callable[[], dist.ProcessGroup], device: torch.device
    ) -> None:
        self._group, self._process_group, self._device = group, process_group, device
        self._is_connected = False

    def connect(self) -> None:
        """NCCL's first operation on a group must involve all of its ranks."""
        if not self._is_connected:
            dist.all_reduce(torch.zeros(1, device=self._device), group=self._process_group())
            self._is_connected = True

    def transfer_tensors(self, sends: Transfers, receives: Transfers) -> None:
        for work in self._start(sends, receives):
            work.wait()  # This makes the CUDA stream wait, not the host.

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        mine, size = as_tensor(frame).to(self._device), self._group.size
        landing, frames = mine.new_empty(len(frame) * size), bytearray(len(frame) * size)
        work = dist.all_gather(
            list(landing.chunk(size)), mine, self._process_group(), async_op=True
        )
        self._wait_on_host(work, timeout)
        self._is_connected = True
        as_tensor(frames).copy_(landing)
        return frames

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        unique = {id(block): block for _, block in sends}
        staged = {key: as_tensor(block).to(self._device) for key, block in unique.items()}
        landings = [
            (peer, torch.empty(len(block), dtype=torch.uint8, device=self._device))
            for peer, block in receives
        ]
        for work in self._start([(peer, staged[id(block)]) for peer, block in sends], landings):
            self._wait_on_host(work, timeout)
        for (_, block), (_, landing) in zip(receives, landings, strict=True):
            as_tensor(block).copy_(landing)

    def _start(self, sends: Transfers, receives: Transfers) -> list[Any]:
        group = self._process_group()
        operations = [
            dist.P2POp(operation, as_tensor(block), group=group, tag=TAG, group_peer=peer)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, block in transfers
        ]
        return dist.batch_isend_irecv(operations)

    def _wait_on_host(self, work: Any, timeout: float | None) -> None:
        def finished() -> bool:
            # Off a GPU, an operation cannot be polled, and `wait` blocks instead.
            if self._device.type == "cuda" and not work.is_completed():
                time.sleep(0)
                return False
            try:
                return bool(work.wait())
            except RuntimeError as error:
                raise waiting.Lost(error) from error

        waiting.wait(self._group, finished, tuple, self._process_group().abort, timeout)
