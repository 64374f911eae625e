"""A group over a torch.distributed process group, on any back end and any accelerator."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from gatherlib import settings
from gatherlib.errors import GatherError, name_ranks
from gatherlib.groups import devices, gloo, waiting
from gatherlib.groups.base import Buffer, Group, Transfers
from gatherlib.groups.device_link import DeviceLink
from gatherlib.groups.gloo import GlooLink
from gatherlib.groups.meeting import Meeting

_IDENTITY_BYTES = 160


class TorchGroup(Group):
    """Host data goes over the group's Gloo, or one opened beside it, or else through the device."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        super().__init__(process_group.rank(), process_group.size())
        # Weak, so that `destroy_process_group` really closes the connections.
        self._reference = weakref.ref(process_group)
        pairs = dist.get_backend_config(process_group).split(",")
        backends = dict(pair.split(":") for pair in pairs)
        self.backend = "+".join(dict.fromkeys(backends.values()))
        kind = devices.kind()
        # A back end that serves the CPU too moves a device's tensors through the host.
        self._has_device_backend = kind in backends and backends[kind] != backends.get("cpu")
        self._links = _Links(GlooLink(self, self._process_group) if "cpu" in backends else None)

    @property
    def device(self) -> torch.device:
        if self._links.device:  # The back end is tied to the device that it was first used on.
            return self._links.device.device
        bound: torch.device | None = getattr(self._reference(), "bound_device_id", None)
        return bound or devices.own()

    @property
    def direct_device(self) -> torch.device | None:
        return self.device if self._has_device_backend else None

    @property
    def prefers_collectives(self) -> bool:
        return isinstance(self._links.host, DeviceLink)

    def all_gather(self, frame: bytearray, timeout: float | None) -> Buffer:
        waiting.check_usable(self)
        if self.size == 1:
            return frame
        return (self._links.host or self._open_host_link(timeout)).all_gather(frame, timeout)

    def broadcast(self, block: Buffer, sender: int, timeout: float | None) -> None:
        self.device_link(timeout).broadcast(block, sender, timeout)

    def transfer(self, sends: Transfers, receives: Transfers, timeout: float | None) -> None:
        if self._links.host and (sends or receives):
            self._links.host.transfer(sends, receives, timeout)

    def wait_for_all(self, timeout: float | None) -> None:
        waiting.check_usable(self)
        if self.prefers_collectives and self._links.meeting:
            self._links.meeting.wait_for_all(timeout)

    def device_link(self, timeout: float | None) -> DeviceLink:
        if self._links.device is None:
            own = bytearray(b"@" + devices.identity(self.device).encode()[: _IDENTITY_BYTES - 1])
            frames = bytes(self.all_gather(own.ljust(_IDENTITY_BYTES), timeout))
            starts = range(1, len(frames), _IDENTITY_BYTES)
            names = [frames[at : at + _IDENTITY_BYTES - 1].decode().strip() for at in starts]
            return self._open_device_link(names, timeout)
        return self._links.device

    def disconnect(self) -> None:
        for link in (self._links.host, self._links.device):
            if link:
                link.disconnect()

    def store(self) -> Any:
        return self._process_group().get_group_store()

    def _open_host_link(self, timeout: float | None) -> GlooLink | DeviceLink:
        links = self._links
        links.meeting = meeting = Meeting(self, self.store(), timeout)
        # Gloo connects every pair of ranks, which takes too long for very many.
        wishes = meeting.share(str(self.size <= settings.gloo_ranks()), timeout)
        links.host = gloo.connect(self, meeting, timeout) if "False" not in wishes else None
        if links.host is None:
            if not self._has_device_backend:
                raise GatherError(
                    f"The {self.backend} group has no device here, and no Gloo connection could be "
                    "opened beside it. Set GLOO_SOCKET_IFNAME, or raise GATHERLIB_GLOO_RANKS."
                )
            names = meeting.share(devices.identity(self.device), timeout)
            links.host = self._open_device_link(names, timeout)
        return links.host

    def _open_device_link(self, identities: list[str], timeout: float | None) -> DeviceLink:
        if sharers := devices.shared_by(identities):
            raise shared_device(sharers, self.backend)
        link = DeviceLink(self, self._process_group, self.device)
        link.connect(timeout)
        self._links.device = link
        return link

    def _process_group(self) -> dist.ProcessGroup:
        group = self._reference()
        if group is None:
            raise GatherError(
                "This process group was destroyed. Gather before `destroy_process_group`, or "
                "prepare the loader again with a new group."
            )
        return group


class GlooBeside(TorchGroup):
    """Some ranks of `parent`, with a Gloo of their own, where `new_group` would need all ranks."""

    def __init__(self, parent: dist.ProcessGroup, ranks: list[int]) -> None:
        super().__init__(parent)
        self.rank, self.size = ranks.index(parent.rank()), len(ranks)
        self._prefix, self.backend = f"gatherlib/ranks {ranks}", "gloo"
        self._has_device_backend, self._links = False, _Links(None)

    def store(self) -> Any:
        return PrefixStore(self._prefix, super().store())


@dataclass
class _Links:
    """Each is opened when it is first needed. A mesh's copy of a group shares them."""

    host: GlooLink | DeviceLink | None
    device: DeviceLink | None = None
    meeting: Meeting | None = None


def shared_device(ranks: list[int], backend: str) -> GatherError:
    return GatherError(
        f"{name_ranks(ranks).capitalize()} are on one device, which {backend} does not allow. "
        "Start one rank for each device, and call `gatherlib.init()` before the model is moved to "
        "one. To share a device, use the back end 'gloo'."
    )
