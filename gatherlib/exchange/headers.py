"""What each rank says before its data moves, and the checks on it.

Every check reads only the headers, which all ranks hold. So all ranks raise, or none does.
"""

import pickle
from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

from gatherlib import settings
from gatherlib.errors import ArgumentError, GatherError, RankMismatchError, by_rank
from gatherlib.payload.packing import PackedBatch
from gatherlib.payload.padding import NO_PADDING, Padding
from gatherlib.payload.spec import FieldSpec, Layout

SAME_DATA_ADVICE = (
    "Give every rank the same data in the same order, with no split by rank: gatherlib deals it. "
    "Only if each rank has its own part, with no sample repeated or dropped to even the parts "
    "out, pass `sharded=True` to `prepare`."
)


_NAME_THEM = (
    " For a result per key, use one `Sums` or `Mean` with `by=`, or give each its own `name=`."
)


class Call(NamedTuple):
    """What every rank must be doing, for their data to belong together."""

    where: str
    pass_fingerprint: int = 0
    dst: int | None = None
    padding: Padding = NO_PADDING
    timeout: float | None = None
    may_wait_long: bool = False
    """Whether ranks may reach it hours apart, as after a loop in which none waits for another."""
    layout: Layout = ()
    """The specs that the result must have, if they are wider than its parts need."""
    rows: Any = None
    """An array of the rows that the result is to have, if not all in order."""

    def checked_timeout(self) -> float | None:
        timeout: Any = self.timeout
        if timeout is None:
            return settings.timeout()
        if not (isinstance(timeout, Real) and 0 < float(timeout) < 1e9):
            raise ArgumentError(f"`timeout` must be a positive number of seconds, not {timeout!r}.")
        return float(timeout)

    def check_dst(self, ranks: int) -> None:
        dst: Any = self.dst
        if dst is not None and not (isinstance(dst, Integral) and 0 <= int(dst) < ranks):
            raise ArgumentError(
                f"`dst` must be a rank within the group, from 0 to {ranks - 1}, not {dst!r}."
            )


class Header(NamedTuple):
    call: tuple[str, int, str, str, int]
    """Where, the fingerprint, `dst`, the padding, and the staging size."""
    fault: tuple[type[GatherError], str] | None
    """The class and text of this rank's error, which it sends in place of its data."""
    max_bytes: int
    layouts: list[bytes]
    batches: list[tuple[int, int]]
    """The place of each batch, and its index into `layouts`."""
    sizes: list[int]


def write(
    call: Call, batches: Sequence[PackedBatch], sizes: list[int], error: Exception | None = None
) -> bytes:
    """Return this rank's header."""
    fault = None
    if error is not None:
        is_ours = isinstance(error, GatherError)
        fault = (type(error), str(error)) if is_ours else (GatherError, repr(error))
    numbers: dict[int, int] = {}  # By identity: a Collector holds each of its layouts once.
    layouts: list[bytes] = []
    places = []
    for place, layout, _ in batches:
        if id(layout) not in numbers:
            numbers[id(layout)] = len(layouts)
            layouts.append(_dump_layout(layout))
        places.append((place, numbers[id(layout)]))
    options = (
        str(call.dst),
        "" if call.padding is NO_PADDING else str(call.padding),
        settings.staging_bytes(),
    )
    stamp = (call.where, call.pass_fingerprint, *options)
    return pickle.dumps((stamp, fault, settings.max_bytes(), layouts, places, sizes))


def read(raw: Sequence[Any], cause: Exception | None) -> list[Header]:
    """Return the headers. Raises if a rank has failed, or if the ranks make different calls."""
    headers = [tuple.__new__(Header, pickle.loads(header)) for header in raw]
    for header in headers:
        if header.fault or header.call != headers[0].call:
            raise _error_of(headers) from cause
    return headers


# Loops send the same few layouts again and again.
@lru_cache(maxsize=256)
def _dump_layout(layout: Layout) -> bytes:
    return pickle.dumps([(path, *spec) for path, spec in layout])


@lru_cache(maxsize=256)
def load_layout(raw: bytes) -> Layout:
    """Return the layout that an item of `Header.layouts` stands for."""
    return tuple([(row[0], tuple.__new__(FieldSpec, row[1:])) for row in pickle.loads(raw)])


def _error_of(headers: Sequence[Header]) -> GatherError:
    faults = {rank: header.fault for rank, header in enumerate(headers) if header.fault}
    if not faults:
        return RankMismatchError(_describe_difference(headers))
    cls, text = next(iter(faults.values()))
    if len(faults) == len(headers) and len(set(faults.values())) == 1:
        return cls(text)
    found = by_rank((rank, text) for rank, (_, text) in faults.items())
    message = f"Nothing was gathered, because of an error on:{found}"
    if len({header.call[0] for header in headers} - {""}) > 1:
        return RankMismatchError(f"{message}\n{_describe_difference(headers)}")
    return cls(message)


def _describe_difference(headers: Sequence[Header]) -> str:
    places, fingerprints, *options = zip(*(header.call for header in headers), strict=True)
    if len(set(places)) > 1:
        return (
            f"The ranks are not making the same call:{by_rank(enumerate(places))}\n"
            "Every rank must run the same loops and make the same gathers, also on a filler."
            + _NAME_THEM
            * all("without a name" in place for place in places)
        )
    if len(set(fingerprints)) > 1:
        found = by_rank(enumerate(f"fingerprint {value:08x}" for value in fingerprints))
        return f"The ranks have drawn different batches:{found}\n{SAME_DATA_ADVICE}"
    found = by_rank(
        (rank, f"dst={dst}, {padding or NO_PADDING}, GATHERLIB_STAGING_BYTES={staging}")
        for rank, (dst, padding, staging) in enumerate(zip(*options, strict=True))
    )
    return f"The ranks passed different options:{found}\nPass the same on every rank."
