"""Tensors from device to device, and host data by way of the device where it has no other."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gatherlib.groups import waiting
from gatherlib.groups.base import TAG, Buffer, Group, Transfers, as_tensor

# torch 2.13 has renamed it.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class DeviceLink:
    """`gather_tensors`, `broadcast_tensor` and `transfer_tensors` only queue work on the device.

    `all_gather`, `broadcast` and `transfer` carry host data. They use a stream of their own, so
    that the host does not wait for what the model has queued.
    """

    def __init__(
        self, group: Group, process_group: Callable[[], dist.ProcessGroup], device: torch.device
    ) -> None:
        self._group, self._process_group, self.device = group, process_group, device
        self._side_stream = torch.Stream(device)

    def connect(self, timeout: float | None) -> None:
        """A group's first operation sets it up, which blocks, and must involve all of its ranks."""

        def first() -> None:
            one = torch.zeros(1, dtype=torch.uint8, device=self.device)
            self.gather_tensors(one.new_empty(self._group.size), one)

        self._on_the_side(first, timeout)

    def gather_tensors(self, into: Tensor, own: Tensor) -> None:
        _all_gather(into, own, self._process_group())

    def broadcast_tensor(self, tensor: Tensor, sender: int) -> None:
        dist.broadcast(tensor, group=self._process_group(), group_src=sender)

    def transfer_tensors(self, sends: Transfers, receives: Transfers) -> None:
        group = self._process_group()
        operations = [
            dist.P2POp(operation, as_tensor(block), group=group, tag=TAG, group_peer=peer)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, block in transfers
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()  # This makes the device's stream wait, not the host.

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        frames = bytearray(len(frame) * self._group.size)

        def run() -> None:
            own = as_tensor(frame).to(self.device)
            landing = own.new_empty(len(frames))
            self.gather_tensors(landing, own)
            as_tensor(frames).copy_(landing)

        self._on_the_side(run, timeout)
        return frames

    def broadcast(self, block: Buffer, sender: int, timeout: float | None) -> None:
        def run() -> None:
            staged = as_tensor(block).to(self.device)
            self.broadcast_tensor(staged, sender)
            as_tensor(block).copy_(staged)

        self._on_the_side(run, timeout)

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        def run() -> None:
            staged = [(peer, as_tensor(block).to(self.device)) for peer, block in sends]
            landings = [
                (peer, torch.empty(len(block), dtype=torch.uint8, device=self.device))
                for peer, block in receives
            ]
            self.transfer_tensors(staged, landings)
            for (_, block), (_, landing) in zip(receives, landings, strict=True):
                as_tensor(block).copy_(landing)

        self._on_the_side(run, timeout)

    def disconnect(self) -> None:
        """End what is under way, so that neither this rank nor its watchdog waits for it."""
        with suppress(RuntimeError):  # Not every back end can.
            self._process_group().abort()

    def _on_the_side(self, action: Callable[[], Any], timeout: float | None) -> None:
        def run() -> None:
            torch.accelerator.set_device_index(self.device.index)
            with self._side_stream:
                action()

        waiting.in_thread(self._group, run, self.disconnect, timeout)
