"""Makes the job's process group, on a back end that all ranks agree on, and ends it at exit."""

import atexit
import logging
import os
import sys
import time
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed

from gatherlib import settings
from gatherlib.errors import GatherError, RankLostError, RankMismatchError, by_rank, name_ranks
from gatherlib.groups import devices
from gatherlib.groups.base import SingleProcess
from gatherlib.groups.launchers import Launch
from gatherlib.groups.meeting import Meeting
from gatherlib.groups.torch_group import shared_device

dist: Any = torch.distributed  # Its stubs leave out the stores.

_GLOO_TIMEOUT = 1800
_FLUSH_SECONDS = 600

_log = logging.getLogger("gatherlib")


def join(
    launch: Launch, place: tuple[str, str], backend: str | None, timeout: float | None
) -> None:
    """Raises RankLostError if a rank does not come, and GatherError if `backend` cannot work."""
    # Libraries that start later, such as DeepSpeed and Accelerate, read these too.
    os.environ.update(MASTER_ADDR=place[0], MASTER_PORT=place[1], WORLD_SIZE=str(launch.size))
    os.environ.update(RANK=str(launch.rank), LOCAL_RANK=str(launch.local_rank))
    # The group's own limit would cut a longer GATHERLIB_TIMEOUT short.
    seconds = timeout or max(settings.timeout() or 0, _GLOO_TIMEOUT)
    limit, early = timedelta(seconds=seconds), SingleProcess()
    early.rank, early.size = launch.rank, launch.size  # It stands in for the group to come.
    try:
        store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.size, timeout=limit))
        meeting = Meeting(early, store, seconds)
        chosen = _agreed_backend(meeting, backend, seconds, launch.rank)
        own_limit = limit if seconds != _GLOO_TIMEOUT else None
        dist.init_process_group(chosen, None, own_limit, launch.size, launch.rank, meeting.store)
    except (RuntimeError, ValueError) as error:
        if isinstance(error, GatherError) and not isinstance(error, RankLostError):
            time.sleep(launch.rank == 0)  # It may host the store, where the others read the cause.
            raise
        raise RankLostError(
            f"Rank {launch.rank} of {launch.size} could not join the job at {':'.join(place)}. "
            "Check that every rank has started, and can reach it. Across hosts, Gloo may need the "
            f"name of the network interface in GLOO_SOCKET_IFNAME. ({error})"
        ) from error
    atexit.register(_leave, weakref.ref(dist.group.WORLD), os.getpid())


def _agreed_backend(meeting: Meeting, asked: str | None, timeout: float, rank: int) -> str:
    kind = devices.kind()
    native = dist.Backend.default_device_backend_map.get(kind, "gloo")
    native = native if dist.is_backend_available(native) else "gloo"
    name = devices.identity(devices.own()) if native != "gloo" and asked != "gloo" else ""
    rows = [text.split("|") for text in meeting.share(f"{asked}|{kind}:{native}|{name}", timeout)]
    wishes, natives, names = map(list, zip(*rows, strict=True))
    if len(set(wishes)) > 1:
        raise RankMismatchError(
            f"The ranks passed different back ends:{by_rank(enumerate(wishes))}"
        )
    sharers = devices.shared_by(names)
    if asked:
        if sharers:
            raise shared_device(sharers, asked)
        return asked
    if len(set(natives)) == 1 and not sharers:
        return "gloo" if native == "gloo" else f"cpu:gloo,{kind}:{native}"
    if rank == 0:
        cause = f"{name_ranks(sharers)} share a device" if sharers else "their devices differ"
        _log.warning("The ranks use Gloo alone, through the host, since %s.", cause)
    return "gloo"


def _leave(made: "weakref.ref[Any]", owner: int) -> None:
    """A last `gather(dst=0)` has only been queued, and ending the process would cut it off."""
    is_ours = os.getpid() == owner and dist.is_initialized() and dist.group.WORLD is made()
    # After an uncaught error, the other ranks may never do their part.
    if not is_ours or getattr(sys, "last_value", None):
        return
    if device := devices.in_use():
        done, deadline = devices.mark(device), time.monotonic() + _FLUSH_SECONDS
        while not done.query():
            if time.monotonic() > deadline:
                return
            time.sleep(0.001)
    time.sleep(0.05)  # See `gloo._let_gloo_finish`.
    dist.destroy_process_group()
