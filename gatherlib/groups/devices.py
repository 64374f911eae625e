"""This rank's accelerator, of whatever make. Nothing here makes the host wait for it."""

import os
import socket
import threading
from typing import Any

import torch

_CPU = torch.device("cpu")
_own_index: int | None = None
_has_selected = False


def kind() -> str | None:
    """Return the type of the machine's accelerator, such as "cuda", if it has one."""
    found = torch.accelerator.current_accelerator()
    return found.type if found and torch.accelerator.is_available() else None


def own() -> torch.device:
    """Return the device that this rank has selected, or the CPU."""
    global _own_index
    if (name := kind()) is None:
        return _CPU
    # The selection belongs to a thread, and a new thread starts on device 0.
    if _own_index is None or threading.current_thread() is threading.main_thread():
        _own_index = torch.accelerator.current_device_index()
    return torch.device(name, _own_index)


def in_use() -> torch.device | None:
    """Like `own`, but None unless the script has started the accelerator."""
    found = torch.accelerator.current_accelerator()
    is_started = found and getattr(torch.get_device_module(found), "is_initialized", lambda: True)()
    return own() if is_started and kind() else None


def select(local_rank: int) -> None:
    """Select the local rank's device, once, unless the script has chosen or filled another."""
    global _has_selected
    if _has_selected or kind() is None:
        return
    _has_selected, accelerator = True, torch.accelerator
    local = local_rank % accelerator.device_count()
    # A query such as `is_bf16_supported` starts the accelerator, but leaves nothing on it.
    if local and accelerator.current_device_index() == 0 and not accelerator.memory_allocated(0):
        accelerator.set_device_index(local)


def identity(device: torch.device) -> str:
    """Return a name that two ranks share only if they share the device. Empty if there is none."""
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    uuid = getattr(describe(device.index), "uuid", None) if describe else None
    # NCCL lets two ranks share a GPU if each is told that it is on a host of its own.
    return f"{os.environ.get('NCCL_HOSTID', socket.gethostname())} {uuid}" if uuid else ""


def shared_by(identities: list[str]) -> list[int]:
    """Return some ranks that share one device, or none."""
    ranks: dict[str, list[int]] = {}
    for rank, name in enumerate(identities):
        ranks.setdefault(name, []).append(rank)
    return next((sharers for name, sharers in ranks.items() if name and sharers[1:]), [])


def mark(device: torch.device) -> Any:
    """Return an event whose `query` says whether the work that is queued now has been done."""
    return torch.accelerator.current_stream(device).record_event()


def has_float64(device: torch.device) -> bool:
    return device.type != "mps" and (
        device.type != "xpu" or torch.xpu.get_device_properties(device).has_fp64
    )
