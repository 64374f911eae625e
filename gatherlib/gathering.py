"""`gather_for_metrics` and `gather`."""

from collections.abc import Callable
from typing import Any

from gatherlib.attribution import rule, unpadding
from gatherlib.attribution.kinds import Field
from gatherlib.attribution.loops import LOOPS, Loop
from gatherlib.errors import GatherError
from gatherlib.exchange import engine, peers
from gatherlib.exchange.headers import Call
from gatherlib.groups import Group, GroupLike, as_group
from gatherlib.loading.loader import PreparedLoader, checked_loader
from gatherlib.passes.step import Step
from gatherlib.payload.codecs import dense
from gatherlib.payload.packing import RankPayload, pack, template_of
from gatherlib.payload.padding import NO_PADDING, Padding, padding_of
from gatherlib.payload.rows import split
from gatherlib.payload.summary import Summary
from gatherlib.payload.tree import unflatten

_Options = tuple[int | None, Padding, float | None]


def gather_for_metrics(
    data: Any,
    *,
    loader: PreparedLoader[Any] | None = None,
    step: Step | None = None,
    dst: int | None = None,
    pad_value: Any = None,
    pad_side: Any = "right",
    timeout: float | None = None,
) -> Any:
    """Return this step's data from every rank, without padding, in the order of one process.

    After the loop it takes the whole pass's data, with one row for each row yielded.

    Args:
        data: Tensors, arrays, lists and single values, in any nest of dicts, tuples and
            dataclasses.
        loader: The prepared loader that the data comes from. By default, the running one.
        step: The `loader.step` of the data's batch, if that may not be the latest batch.
        dst: The one rank of the group that gets the result. The others get None.
        pad_value: Pads dimensions after the first to a common size. One value, or one per key.
        pad_side: "right" or "left": where that padding goes. One side, or one per key.
        timeout: Seconds to wait for the other ranks. By default, the group's own limit.

    Raises:
        GatherError: On every rank, if the data may be of another batch, or cannot be joined.

    >>> from torch.utils.data import DataLoader
    >>> from gatherlib import prepare
    >>> for batch in prepare(DataLoader(range(3), batch_size=2)):
    ...     print(gather_for_metrics({"x": batch, "sum": batch.sum()}))
    {'x': tensor([0, 1]), 'sum': tensor([1])}
    {'x': tensor([2]), 'sum': tensor([2])}
    """
    options = (dst, padding_of(pad_value, pad_side), timeout)
    log = None if loader is None else checked_loader(loader).log
    if step is not None:
        LOOPS.note_used(rule.named_step(step, log).origin)
        return _gather_step(data, step, None, options)
    loop = rule.latest_loop(log) if log else _find_loop(data, timeout)
    if loop.has_ended or loop.step is None:
        return gather_whole_pass(data, loop, dst, pad_value, pad_side, timeout)
    result = _gather_step(data, loop.step, loop, options)
    loop.note_gather(was_inferred=log is None)
    return result


def gather(
    data: Any,
    *,
    group: GroupLike = None,
    dst: int | None = None,
    pad_value: Any = None,
    pad_side: Any = "right",
    timeout: float | None = None,
) -> Any:
    """Return every rank's data, rank by rank. It keeps every row: no loader is involved.

    The arguments are those of `gather_for_metrics`. `group` is all ranks by default.

    >>> gather({"seconds": 1.5, "files": ["a", "b"]})
    {'seconds': [1.5], 'files': ['a', 'b']}
    """
    members = as_group(group)

    def make_payload() -> RankPayload:
        tree = split(data, None)
        return RankPayload(
            [pack(tree, members.rank, None, members.direct_device)], template_of(tree)
        )

    call = Call("gather", 0, dst, padding_of(pad_value, pad_side), timeout)
    return engine.run(members, call, make_payload)


def _find_loop(data: Any, timeout: float | None) -> Loop:
    running, ended = LOOPS.candidates()
    if not (running or ended):
        raise GatherError(
            "No prepared loader has been read. Loop over `gatherlib.prepare(loader)`, or use "
            "`gatherlib.gather` for data that comes from no loader."
        )
    try:
        return rule.find_loop(LOOPS, data)
    except GatherError as error:  # The other ranks may have no doubt, and be gathering.
        engine.refuse((running or ended[0]).record.group, error, timeout)
        raise


def _gather_step(data: Any, step: Step, loop: Loop | None, options: _Options) -> Any:
    """With `loop`, the step was not named, and the data must be shown to be of it."""
    record = step.origin
    record.check_lockstep()
    record.run_deferred_checks()
    if loop:
        record.check_nothing_skipped()
    if record.group.size == 1 and not (record.even_batches or record.group.peers):
        loop = None  # Nothing is dropped or reordered, so it does not matter whose data it is.
        has_options = not (options[0] is options[2] is None and options[1] is NO_PADDING)
        if not has_options and (copy := dense.copy_of(split(data, step.size, step.collated))):
            return unflatten(copy)
    fields: list[Field] = []

    def make_payload() -> RankPayload:
        tree = split(data, step.size, step.collated)
        fields.extend(rule.checked_fields(loop, tree) if loop else ())
        return RankPayload(unpadding.pack_step(tree, step), template_of(tree))

    where = f"gather_for_metrics at step {step.number} of {record.name}"
    call = Call(where, step.pass_fingerprint, *options)
    result = _run(record.group, call, make_payload, data)
    if loop:
        loop.kinds.note(fields, step)
    return result


def gather_whole_pass(
    data: Any,
    loop: Loop,
    dst: int | None = None,
    pad_value: Any = None,
    pad_side: Any = "right",
    timeout: float | None = None,
) -> Any:
    """`gather_for_metrics`, for data that is known to be of a loop that has ended."""

    def make_payload() -> RankPayload:
        tree = split(data, loop.rows_yielded)
        return RankPayload(unpadding.pack_pass(tree, loop), template_of(tree))

    record, where = loop.record, f"gather_for_metrics after {loop.name}"
    if not record.is_complete:
        where += f", which took {loop.steps} steps"
    record.run_deferred_checks()
    call = Call(where, record.fingerprint, dst, padding_of(pad_value, pad_side), timeout)
    result = _run(record.group, call, make_payload, data, data)
    loop.note_gather(was_inferred=False)
    return result


def _run(
    group: Group, call: Call, make: Callable[[], RankPayload], data: Any, if_empty: Any = None
) -> Any:
    checked = peers.checked(group, call, make, lambda: Summary().add(data))
    return engine.run(group, call, checked, if_empty)
