"""The environment variables that gatherlib reads, each once."""

import mmap
import os
import re
from functools import cache

from gatherlib.errors import ArgumentError


@cache
def timeout() -> float | None:
    """Seconds to wait for other ranks, where a call names none."""
    return _number("GATHERLIB_TIMEOUT")


@cache
def staging_bytes() -> int:
    """The most memory that data in transit takes, on the host or on a GPU."""
    return int(_number("GATHERLIB_STAGING_BYTES") or 64 << 20)


@cache
def gloo_ranks() -> int:
    """The most ranks for which a Gloo connection is opened beside a device-only group."""
    return int(_number("GATHERLIB_GLOO_RANKS") or 256)


@cache
def max_bytes() -> int:
    """The largest result that this rank accepts."""
    pages = os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 1 << 40  # Not on Windows
    return int(_number("GATHERLIB_MAX_BYTES") or pages * mmap.PAGESIZE)


def _number(name: str) -> float | None:
    text = os.environ.get(name)
    if not text:
        return None
    if not re.fullmatch(r"[\d.]*[1-9][\d.]*(e\d\d?)?", text) or text.count(".") > 1:
        raise ArgumentError(f"{name} must be a positive number, such as 60 or 2e9, not {text!r}.")
    return float(text)
