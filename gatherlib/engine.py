"""The one path of every gather: pack, exchange headers, check, deliver, merge."""

from collections.abc import Callable
from typing import Any, TypeVar

from gatherlib import headers
from gatherlib.errors import GatherError
from gatherlib.groups import Group
from gatherlib.headers import Call as Call
from gatherlib.payload.merge import Merge
from gatherlib.payload.packing import Parcel, pack
from gatherlib.payload.tree import Rows
from gatherlib.wire import Exchange

T = TypeVar("T")

_CONFIRMED_BYTES = 128 << 20  # One rank alone may lack the memory for a larger result.


def run(group: Group, call: Call, make_parcel: Callable[[], Parcel], if_empty: Any = None) -> Any:
    """Join all ranks' parcels. If `make_parcel` fails on one rank, every rank raises."""
    cause = timeout = None
    try:
        timeout = call.checked_timeout()
        call.check_dst(group.size)
        parts, template = make_parcel()
        blocks = [block for part in parts for block in part.buffers]
        header = headers.write(call, parts, list(map(len, blocks)), None)
    except Exception as error:  # The others are waiting: tell them before raising it.
        cause, blocks = error, []
        fault = str(error) if isinstance(error, GatherError) else repr(error)
        header = headers.write(call, [], [], fault)
    exchange = Exchange(group, header, blocks, timeout)
    try:
        received = headers.read([frame.header for frame in exchange.frames], cause)
    finally:
        cause = None  # Or its traceback and this frame would keep each other, and the loop, alive.
    arranged = headers.arrange(received, call)
    receives = call.dst is None or call.dst == group.rank
    if arranged is None:
        return if_empty if receives else None
    plan, order = arranged
    sizes = [header.sizes for header in received]

    def allocate() -> Merge | None:
        return Merge(plan, order, sizes, group.direct_device) if receives else None

    is_huge = plan.dense_bytes > _CONFIRMED_BYTES
    merge = confirmed(group, "allocating a result", allocate, timeout) if is_huge else allocate()
    exchange.deliver(merge.targets if merge else None, call.dst)

    def result() -> Any:
        return merge and merge.result(template, call.pad_value)

    # A class may be missing on one rank alone. That costs a round to find out, once per class.
    if not plan.classes or (plan.classes, call.dst) in group.memory.classes:
        return result()
    value = confirmed(group, f"rebuilding the result of {call.where}", result, timeout)
    group.memory.classes.add((plan.classes, call.dst))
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
