"""`gather_for_metrics` and `gather`."""

from typing import Any

from gatherlib import attribution, batches, engine
from gatherlib.engine import Call
from gatherlib.errors import GatherError
from gatherlib.groups import GroupLike, as_group
from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.loops import Loop
from gatherlib.loading.steps import Pass, Step
from gatherlib.payload import dense
from gatherlib.payload.packing import Parcel, pack, template_of
from gatherlib.payload.tree import Tree, flatten, unflatten


def gather_for_metrics(
    data: Any,
    *,
    loader: PreparedLoader[Any] | None = None,
    step: Step | None = None,
    dst: int | None = None,
    pad_value: Any = None,
    timeout: float | None = None,
) -> Any:
    """This step's data from every rank, without padding, in the order of one process.

    After the loop it takes the whole pass's data, with one row for each row yielded.

    Args:
        data: Tensors, arrays, lists and single values, in any nest of dicts, tuples and
            dataclasses.
        loader: The prepared loader that the data comes from. By default, the running one.
        step: The `loader.step` of the data's batch, if that may not be the latest batch.
        dst: The one rank of the group that gets the result. The others get None.
        pad_value: Pads dimensions after the first to a common size. One value, or one per key.
        timeout: Seconds to wait for the other ranks. By default, the group's own limit.

    >>> from torch.utils.data import DataLoader
    >>> from gatherlib import prepare
    >>> for batch in prepare(DataLoader(range(3), batch_size=2)):
    ...     print(gather_for_metrics({"x": batch, "sum": batch.sum()}))
    {'x': tensor([0, 1]), 'sum': tensor([1])}
    {'x': tensor([2]), 'sum': tensor([2])}
    """
    options = (dst, pad_value, timeout)
    if step is not None:
        return _gather_step(data, attribution.checked_step(step, loader), None, options)
    loop = attribution.find_loop(data, timeout) if loader is None else attribution.loop_of(loader)
    if loop.ended:
        return _gather_pass(data, loop.record, options)
    assert loop.step, "a running loop has yielded"
    return _gather_step(data, loop.step, loop, options)


def gather(
    data: Any,
    *,
    group: GroupLike = None,
    dst: int | None = None,
    pad_value: Any = None,
    timeout: float | None = None,
) -> Any:
    """Every rank's data, rank by rank. It keeps every row: no loader is involved.

    The arguments are those of `gather_for_metrics`. `group` is all ranks by default.

    >>> gather({"seconds": 1.5, "files": ["a", "b"]})
    {'seconds': [1.5], 'files': ['a', 'b']}
    """
    members = as_group(group)

    def make_parcel() -> Parcel:
        tree = flatten(data, None)
        return Parcel([pack(tree, members.rank, None, members.direct_device)], template_of(tree))

    return engine.run(members, Call("gather", 0, dst, pad_value, timeout), make_parcel)


_Options = tuple[int | None, Any, float | None]


def _gather_step(data: Any, step: Step, loop: Loop | None, options: _Options) -> Any:
    record = step.origin
    check_lockstep(record)

    def checked_tree() -> Tree:
        tree = flatten(data, step.size)
        if loop:
            attribution.check_skipped_steps(loop, tree)
        return tree

    # In a world of one, plain tensors need only be copied.
    is_alone = record.group.size == 1 and not record.even_batches
    has_options = not (options[0] is options[1] is options[2] is None)
    if is_alone and not has_options and (copy := dense.copy_of(checked_tree())):
        return unflatten(copy)

    def make_parcel() -> Parcel:
        tree = checked_tree()
        return Parcel(batches.pack_step(tree, step), template_of(tree))

    where = f"gather_for_metrics at step {step.number} of {record.name}"
    return engine.run(record.group, Call(where, step.order, *options), make_parcel)


def _gather_pass(data: Any, record: Pass, options: _Options) -> Any:
    def make_parcel() -> Parcel:
        tree = flatten(data, record.rows_yielded)
        return Parcel(batches.pack_pass(tree, record), template_of(tree))

    where = f"gather_for_metrics after {record.name}"
    if not record.complete:
        where += f", left after {record.steps} steps"
    result = engine.run(record.group, Call(where, record.order, *options), make_parcel, data)
    record.gathered_whole = record.claimed = True
    return result


def check_lockstep(record: Pass) -> None:
    # Refused from the first step on: at the last one, some ranks are not there to be told.
    if not record.in_lockstep:
        raise GatherError(
            "Some ranks may run fewer steps of this loop than others, and miss a gather. That "
            "comes with even_steps=False, balance=True, or Accelerate's even_batches=False. Use a "
            "`Collector` or a `Mean`, or leave that option out."
        )
