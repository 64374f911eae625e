"""The one path of every gather: pack, exchange headers, check, deliver, merge."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from gatherlib.exchange import device_wire, headers, plans
from gatherlib.exchange.headers import Call as Call
from gatherlib.exchange.wire import Exchange
from gatherlib.groups import Group, waiting
from gatherlib.payload.merge import Merge
from gatherlib.payload.packing import RankPayload, pack
from gatherlib.payload.rows import Rows
from gatherlib.payload.tree import unflatten

T = TypeVar("T")

_CONFIRMED_BYTES = 128 << 20  # One rank alone may lack the memory for a larger result.


def run(
    group: Group, call: Call, make_payload: Callable[[], RankPayload], if_empty: Any = None
) -> Any:
    """Return all ranks' payloads, joined. If `make_payload` fails on one rank, all raise."""
    cause = timeout = None
    try:
        timeout = call.checked_timeout()
        call.check_dst(group.size)
        call.padding.check()
        batches, template = make_payload()
        blocks = [block for batch in batches for block in batch.buffers]
        header = headers.write(call, batches, list(map(len, blocks)))
    except Exception as error:  # The others are waiting: tell them before raising it.
        cause, blocks = error, []
        header = headers.write(call, [], [], error)
    if call.may_wait_long:
        group.wait_for_all(timeout)
    exchange = Exchange(group, header, blocks, timeout)
    try:
        received = headers.read([frame.header for frame in exchange.frames], cause)
    finally:
        cause = None  # Or its traceback and this frame would keep each other, and the loop, alive.
    arranged = plans.arrange(received, call)
    receives = call.dst is None or call.dst == group.rank
    if arranged is None:
        return if_empty if receives else None
    plan, order = arranged
    if plan.device_bytes and group.size > 1:
        group.device_link(timeout)  # All ranks raise if two of them are on one device.
    sizes = [header.sizes for header in received]

    def allocate() -> Merge | None:
        return Merge(plan, order, sizes, group.direct_device) if receives else None

    # One rank alone may lack the memory. A device keeps what it has once found.
    on_device = [frame.device_bytes for frame in exchange.frames]
    needed = plan.device_bytes + device_wire.staging_bytes(on_device) if plan.device_bytes else 0
    is_in_doubt = plan.host_bytes > _CONFIRMED_BYTES or needed > group.state.device_bytes

    def allocate_with_room() -> Merge | None:
        merge = allocate()
        if needed:
            torch.empty(needed - plan.device_bytes, dtype=torch.uint8, device=group.direct_device)
        return merge

    merge = (
        confirmed(group, "allocating a result", allocate_with_room, timeout)
        if is_in_doubt
        else None
    )
    if needed > group.state.device_bytes:
        group.state.device_bytes = needed + needed // 4
    with waiting.ending_all_on_failure(group):
        merge = merge or allocate()
        exchange.deliver(merge.targets if merge else None, call.dst)

    def result() -> Any:
        return merge and unflatten(merge.fields(template, call.padding, call.rows))

    # A class may be missing on one rank alone. That costs a round to find out, once per class.
    if not plan.classes or (plan.classes, call.dst) in group.state.classes:
        return result()
    value = confirmed(group, f"rebuilding the result of {call.where}", result, timeout)
    group.state.classes.add((plan.classes, call.dst))
    return value


def confirmed(group: Group, where: str, action: Callable[[], T], timeout: float | None = None) -> T:
    """Do something local, then make sure that it worked on every rank."""
    results = []

    def make_payload() -> RankPayload:
        results.append(action())
        return RankPayload([], {})

    run(group, Call(where, timeout=timeout), make_payload)
    return results[0]


def share(group: Group, where: str, value: T, dst: int | None = None) -> list[T]:
    """Return every rank's `value`. With `dst`, the other ranks get None."""
    return share_result(group, Call(where, dst=dst), lambda: value)


def share_result(group: Group, call: Call, compute: Callable[[], T]) -> list[T]:
    """What `compute` returns on each rank. If it fails on one, every rank raises."""
    values: list[T] = run(
        group, call, lambda: RankPayload([pack({(): Rows([compute()])}, group.rank)], {})
    )
    return values


def from_first(groups: Sequence[Group], where: str, compute: Callable[[], T]) -> T:
    """Return what `compute` gives on the rank that is first in all `groups`."""
    if not groups:
        return compute()
    *inner, outer = groups
    values: list[Any] = share_result(
        outer, Call(where), lambda: None if outer.rank else from_first(inner, where, compute)
    )
    return values[0]  # type: ignore[no-any-return]


def most(groups: Sequence[Group], where: str, compute: Callable[[], int]) -> int:
    """Return the most that `compute` gives on any rank of `groups`."""
    if not groups:
        return compute()
    *inner, outer = groups
    return max(share_result(outer, Call(where), lambda: most(inner, where, compute)))


def refuse(group: Group, error: Exception, timeout: float | None, where: str = "") -> None:
    """Raise `error` on every rank, in place of a gather that the others may be making."""

    def fail() -> RankPayload:
        raise error

    run(group, Call(where, timeout=timeout), fail)
