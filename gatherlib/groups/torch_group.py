"""A group over a torch.distributed process group, on Gloo, NCCL or both."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from gatherlib import settings
from gatherlib.errors import GatherError
from gatherlib.groups import waiting
from gatherlib.groups.base import Buffer, Group, Transfers
from gatherlib.groups.gloo import GlooLink
from gatherlib.groups.nccl import NcclLink


class TorchGroup(Group):
    """Host data goes over Gloo if the group has it, and otherwise by way of the GPU."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        super().__init__(process_group.rank(), process_group.size())
        # Weak, so that `destroy_process_group` really closes the connections.
        self._reference = weakref.ref(process_group)
        backends = backends_of(process_group)
        self.backend = "+".join(dict.fromkeys(backends.values()))
        self._device_link: NcclLink | None = None
        if backends.get("cuda") == "nccl" and torch.cuda.is_available():
            self.direct_device = self.device
            self._device_link = NcclLink(self, self._process_group, self.device)
        self._host_link: GlooLink | NcclLink
        if "cpu" in backends:
            self._host_link = GlooLink(self, self._process_group)
        elif self._device_link:
            self._host_link = self._device_link
            self.largest_message = max(settings.staging_bytes() // self.size, 1)
        else:
            raise GatherError(f"gatherlib runs on Gloo, NCCL and MPI, not on {self.backend}.")

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        waiting.check_usable(self)
        return self._host_link.all_gather(frame, timeout)

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        blocks = [block for _, block in (*sends, *receives)]
        if blocks and self._device_link and isinstance(blocks[0], torch.Tensor):
            self._device_link.transfer_tensors(sends, receives)
        elif blocks:
            self._host_link.transfer(sends, receives, timeout)

    def connect_devices(self) -> None:
        if self._device_link:
            self._device_link.connect()

    def store(self) -> Any:
        return self._process_group().get_group_store()

    def _process_group(self) -> dist.ProcessGroup:
        group = self._reference()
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
