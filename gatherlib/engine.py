"""The one path of every gather: pack, exchange headers, check, deliver, merge.

Every check reads only the headers, which all ranks hold. So all ranks raise, or none does.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

from gatherlib import settings
from gatherlib.errors import GatherError, by_rank
from gatherlib.groups import Group
from gatherlib.payload.dense import too_large
from gatherlib.payload.forms import Form, Layout, agree, classes_in
from gatherlib.payload.merge import Announced, Merge, count_rows, dense_bytes
from gatherlib.payload.packing import Parcel, pack
from gatherlib.payload.tree import Path, Rows
from gatherlib.wire import Exchange

T = TypeVar("T")

SHARDED_ADVICE = (
    "Every rank must be given the same data, and gatherlib deals it. If each rank has its own "
    "part already, pass `sharded=True` to `prepare`."
)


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


class _Header(NamedTuple):
    where: str
    order: int
    options: str
    max_bytes: int
    fault: str | None
    parts: list[tuple[int, bytes]]
    sizes: list[int]


def run(group: Group, call: Call, make_parcel: Callable[[], Parcel], if_empty: Any = None) -> Any:
    """Join all ranks' parcels. If `make_parcel` fails on one rank, every rank raises."""
    cause, fault, timeout, limit = None, None, None, 0
    try:
        timeout, limit = _checked_timeout(call.timeout), settings.max_bytes()
        _check_dst(call.dst, group)
        parcel = make_parcel()
        parts = [(part.place, _dump_layout(part.layout)) for part in parcel.parts]
    except Exception as error:  # The others are waiting: tell them before raising it.
        cause, fault = error, str(error) if isinstance(error, GatherError) else repr(error)
        parcel, parts = Parcel([], {}), []
    buffers = [buffer for part in parcel.parts for buffer in part.buffers]
    mine = (call.where, call.order, _options(call), limit, fault, parts, list(map(len, buffers)))
    exchange = Exchange(group, pickle.dumps(mine), buffers, timeout)

    headers = [_Header._make(pickle.loads(frame.header)) for frame in exchange.frames]
    if any(header.fault for header in headers):
        raise GatherError(_describe_faults(headers)) from cause
    _check_same_call(headers)
    announced = sorted(
        Announced(place, rank, _load_layout(layout))
        for rank, header in enumerate(headers)
        for place, layout in header.parts
    )
    receives = call.dst is None or call.dst == group.rank
    if not announced:
        return if_empty if receives else None
    layouts = {id(part.layout): part.layout for part in announced}  # Equal ones are one object.
    forms = dict(call.layout) or _agree(layouts, announced, call.pad_value)
    rows = count_rows(announced)
    _check_size(dense_bytes(forms, rows), headers, call.dst)
    merge = None
    if receives:
        sizes = [header.sizes for header in headers]
        merge = Merge(announced, sizes, forms, rows, call.pad_value, group.direct_device)
    exchange.deliver(merge.targets if merge else None, call.dst)

    def result() -> Any:
        return merge and merge.result(parcel.template)

    # A class may be missing on one rank alone. That costs a round to find out, once per class.
    classes = {(name, call.dst) for layout in layouts.values() for name in classes_in(layout)}
    if classes <= group.memory.classes:
        return result()
    value = confirmed(group, f"rebuilding the result of {call.where}", result, timeout)
    group.memory.classes |= classes
    return value


def confirmed(group: Group, where: str, action: Callable[[], T], timeout: float | None = None) -> T:
    """Do something local, then make sure that it worked on every rank."""
    results = []

    def make_parcel() -> Parcel:
        results.append(action())
        return Parcel([], {})

    run(group, Call(where, timeout=timeout), make_parcel)
    return results[0]


def share(group: Group, where: str, value: T, timeout: float | None = None) -> list[T]:
    """Every rank's `value`."""
    return share_result(group, Call(where, timeout=timeout), lambda: value)


def share_result(group: Group, call: Call, compute: Callable[[], T]) -> list[T]:
    """What `compute` returns on each rank. If it fails on one, every rank raises."""
    values: list[T] = run(
        group, call, lambda: Parcel([pack({(): Rows([compute()])}, group.rank)], {})
    )
    return values


def refuse(group: Group, message: str, timeout: float | None) -> None:
    """Raise on every rank, in place of a gather that the others may be making."""

    def fail() -> Parcel:
        raise GatherError(message)

    run(group, Call("", timeout=timeout), fail)


# Loops send the same few layouts again and again.
@lru_cache(maxsize=256)
def _dump_layout(layout: Layout) -> bytes:
    return pickle.dumps(layout)


_load_layout: Callable[[bytes], Layout] = lru_cache(maxsize=256)(pickle.loads)


def _checked_timeout(timeout: Any) -> float | None:
    if timeout is not None and not (isinstance(timeout, Real) and 0 < float(timeout) < 1e9):
        raise GatherError(f"`timeout` must be a positive number of seconds, not {timeout!r}.")
    return settings.timeout() if timeout is None else float(timeout)


def _check_dst(dst: Any, group: Group) -> None:
    if dst is not None and not (isinstance(dst, Integral) and 0 <= int(dst) < group.size):
        raise GatherError(
            f"`dst` must be a rank within the group, from 0 to {group.size - 1}, not {dst!r}."
        )


def _options(call: Call) -> str:
    def spell(value: Any) -> str:
        if not isinstance(value, Mapping):
            return str(value)
        return "{" + ", ".join(sorted(f"{key!r}: {spell(value[key])}" for key in value)) + "}"

    options = f"dst={call.dst}, pad_value={spell(call.pad_value)}"
    return f"{options}, GATHERLIB_STAGING_BYTES={settings.staging_bytes()}"


def _describe_faults(headers: Sequence[_Header]) -> str:
    faults = [(rank, header.fault) for rank, header in enumerate(headers) if header.fault]
    if len(faults) == len(headers) and len({fault for _, fault in faults}) == 1:
        return faults[0][1]
    message = f"Nothing was gathered, because of an error on:{by_rank(faults)}"
    if len({header.where for header in headers} - {""}) > 1:
        return f"{message}\n{_describe_places(headers)}"
    return message


def _describe_places(headers: Sequence[_Header]) -> str:
    found = by_rank(enumerate(header.where for header in headers))
    return (
        f"The ranks are not making the same call:{found}\n"
        "Every rank must run the same loops and make the same gathers, also on a filler."
    )


def _check_same_call(headers: Sequence[_Header]) -> None:
    first = headers[0]
    if all(header[:3] == first[:3] for header in headers):
        return
    if any(header.where != first.where for header in headers):
        raise GatherError(_describe_places(headers))
    if any(header.order != first.order for header in headers):
        found = by_rank(enumerate(f"fingerprint {header.order:08x}" for header in headers))
        raise GatherError(f"The ranks have drawn different batches:{found}\n{SHARDED_ADVICE}")
    found = by_rank(enumerate(header.options for header in headers))
    raise GatherError(f"The ranks passed different options:{found}\nPass the same on every rank.")


def _check_size(dense: int, headers: Sequence[_Header], dst: int | None) -> None:
    size = max(dense, sum(sum(header.sizes) for header in headers))
    limit = min(header.max_bytes for header in headers) if dst is None else headers[dst].max_bytes
    if size > limit:
        raise GatherError(f"The result is too large: {too_large(size, limit)}")


def _agree(
    layouts: dict[int, Layout], announced: Sequence[Announced], pad_value: Any
) -> dict[Path, Form]:
    def attribute(texts: list[str]) -> str:
        text_of = dict(zip(layouts, texts, strict=True))
        return by_rank(sorted((part.rank, text_of[id(part.layout)]) for part in announced))

    return agree(list(layouts.values()), pad_value, attribute)
