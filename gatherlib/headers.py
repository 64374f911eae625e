"""What each rank says before its data moves, and the checks on it.

Every check reads only the headers, which all ranks hold. So all ranks raise, or none does.
"""

import pickle
from collections.abc import Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

from gatherlib import settings
from gatherlib.errors import GatherError, by_rank
from gatherlib.payload.dense import too_large
from gatherlib.payload.forms import Form, Layout, agree
from gatherlib.payload.merge import Blueprint, blueprint
from gatherlib.payload.packing import Part

SHARDED_ADVICE = (
    "Every rank must be given the same data, and gatherlib deals it. If each rank has its own "
    "part already, pass `sharded=True` to `prepare`."
)

_BLUEPRINTS_KEPT = 256
_blueprints: dict[Any, Blueprint] = {}


class Call(NamedTuple):
    """What every rank must be doing, for their data to belong together."""

    where: str
    order: int = 0
    """A fingerprint of the batches that the loader has drawn."""
    dst: int | None = None
    pad_value: Any = None
    timeout: float | None = None
    layout: Layout = ()
    """The forms that the result must have, if they are wider than its parts need."""

    def checked_timeout(self) -> float | None:
        timeout: Any = self.timeout
        if timeout is None:
            return settings.timeout()
        if not (isinstance(timeout, Real) and 0 < float(timeout) < 1e9):
            raise GatherError(f"`timeout` must be a positive number of seconds, not {timeout!r}.")
        return float(timeout)

    def check_dst(self, ranks: int) -> None:
        dst: Any = self.dst
        if dst is not None and not (isinstance(dst, Integral) and 0 <= int(dst) < ranks):
            raise GatherError(
                f"`dst` must be a rank within the group, from 0 to {ranks - 1}, not {dst!r}."
            )


class Header(NamedTuple):
    call: tuple[str, int, str, str, int]
    """Where, the order, `dst`, `pad_value`, and the staging size."""
    fault: str | None
    max_bytes: int
    layouts: list[bytes]
    parts: list[tuple[int, int]]
    """The place of each part, and its index into `layouts`."""
    sizes: list[int]


def write(call: Call, parts: Sequence[Part], sizes: list[int], fault: str | None) -> bytes:
    numbers: dict[int, int] = {}  # By identity: a Collector holds each of its layouts once.
    layouts: list[bytes] = []
    places = []
    for place, layout, _ in parts:
        if id(layout) not in numbers:
            numbers[id(layout)] = len(layouts)
            layouts.append(_dump_layout(layout))
        places.append((place, numbers[id(layout)]))
    stamp = (
        call.where,
        call.order,
        str(call.dst),
        _spelled(call.pad_value),
        settings.staging_bytes(),
    )
    return pickle.dumps((stamp, fault, settings.max_bytes(), layouts, places, sizes))


def read(raw: Sequence[Any], cause: Exception | None) -> list[Header]:
    """The headers, if no rank has failed and all are making one call."""
    headers = [tuple.__new__(Header, pickle.loads(header)) for header in raw]
    for header in headers:
        if header.fault or header.call != headers[0].call:
            raise GatherError(_describe_faults(headers) or _describe_difference(headers)) from cause
    return headers


def arrange(
    headers: Sequence[Header], call: Call
) -> tuple[Blueprint, list[tuple[int, int]]] | None:
    """The result's plan, and the rank and layout of each part in order. None if there is none."""
    numbers: dict[bytes, int] = {}
    parts = []
    for rank, header in enumerate(headers):
        shared = [numbers.setdefault(layout, len(numbers)) for layout in header.layouts]
        parts += [(place, rank, shared[own]) for place, own in header.parts]
    if not parts:
        return None
    parts.sort()
    uses = [0] * len(numbers)
    for _, _, number in parts:
        uses[number] += 1
    order = [part[1:] for part in parts]
    key = (*numbers, *uses, headers[0].call[3], call.layout)
    plan = _blueprints.get(key)
    if plan is None:
        plan = _plan(list(map(_load_layout, numbers)), uses, order, call)
        if len(_blueprints) == _BLUEPRINTS_KEPT:
            _blueprints.clear()
        if len(numbers) <= len(headers):  # That of a whole pass may be large, and is used once.
            _blueprints[key] = plan
    _check_size(plan, headers, call.dst)
    return plan, order


def _plan(
    layouts: list[Layout], uses: list[int], order: list[tuple[int, int]], call: Call
) -> Blueprint:
    def attribute(texts: list[str]) -> str:
        return by_rank((rank, texts[number]) for rank, number in sorted(set(order)))

    return blueprint(layouts, uses, dict(call.layout) or agree(layouts, call.pad_value, attribute))


# Loops send the same few layouts again and again.
@lru_cache(maxsize=256)
def _dump_layout(layout: Layout) -> bytes:
    return pickle.dumps([(path, *form) for path, form in layout])


@lru_cache(maxsize=256)
def _load_layout(raw: bytes) -> Layout:
    return tuple([(row[0], tuple.__new__(Form, row[1:])) for row in pickle.loads(raw)])


def _spelled(value: Any) -> str:
    if value is None or not isinstance(value, Mapping):
        return repr(value) if isinstance(value, str) else str(value)
    return "{" + ", ".join(sorted(f"{key!r}: {_spelled(value[key])}" for key in value)) + "}"


def _check_size(plan: Blueprint, headers: Sequence[Header], dst: int | None) -> None:
    size = max(plan.dense_bytes, sum([sum(header.sizes) for header in headers]))
    limit = min([h.max_bytes for h in headers]) if dst is None else headers[dst].max_bytes
    if size > limit:
        raise GatherError(f"The result is too large: {too_large(size, limit)}")


def _describe_faults(headers: Sequence[Header]) -> str | None:
    faults = [(rank, header.fault) for rank, header in enumerate(headers) if header.fault]
    if not faults:
        return None
    if len(faults) == len(headers) and len({fault for _, fault in faults}) == 1:
        return faults[0][1]
    message = f"Nothing was gathered, because of an error on:{by_rank(faults)}"
    if len({header.call[0] for header in headers} - {""}) > 1:
        return f"{message}\n{_describe_difference(headers)}"
    return message


def _describe_difference(headers: Sequence[Header]) -> str:
    places, orders, *options = zip(*(header.call for header in headers), strict=True)
    if len(set(places)) > 1:
        return (
            f"The ranks are not making the same call:{by_rank(enumerate(places))}\n"
            "Every rank must run the same loops and make the same gathers, also on a filler."
        )
    if len(set(orders)) > 1:
        found = by_rank(enumerate(f"fingerprint {order:08x}" for order in orders))
        return f"The ranks have drawn different batches:{found}\n{SHARDED_ADVICE}"
    spell = "dst={}, pad_value={}, GATHERLIB_STAGING_BYTES={}".format
    found = by_rank(enumerate(map(spell, *options)))
    return f"The ranks passed different options:{found}\nPass the same on every rank."
