"""The rule that says whose data a gather holds. docs/guide.md states it for users.

Each rank applies it alone. Its choice, or its error, travels in the gather's header.
"""

import threading
from typing import Any

from gatherlib.attribution.kinds import Field, fields_of
from gatherlib.attribution.loops import LoaderLog, Loop, Loops, side_by_side
from gatherlib.errors import ArgumentError, GatherError
from gatherlib.passes.step import Step
from gatherlib.payload.rows import row_mismatch, split
from gatherlib.payload.tree import Tree

_NAME_THE_STEP = "keep `loader.step` with each batch as it is yielded, and pass it as `step=`"


def find_loop(loops: Loops, data: Any) -> Loop:
    """Return the loop that `data` is of. Raises GatherError if it could be of several."""
    running, ended = loops.candidates()
    if running and loops.is_interleaved(running):
        raise side_by_side()
    if not ended:
        assert running, "the caller has seen that there is a loop"
        return running
    whole = [loop for loop in ended if is_whole_pass(data, loop)]
    if running is None:
        meant = whole or ended[:1]
    else:
        # An inner pass has the first claim, unless its results were taken batch by batch.
        has_claim = any(loop.was_gathered_whole for loop in whole) or any(
            not loop.was_used and loop.record.remainder != 0 for loop in ended
        )
        is_batch = _is_batch_of(data, running)
        if not has_claim and (is_batch or not whole):
            return running
        meant = whole + [running] * is_batch if has_claim and whole else []
    if not meant or any(_treatment(loop) != _treatment(meant[0]) for loop in meant):
        raise GatherError(
            "This data could belong to more than one prepared loader. Say which, with `loader=`. "
            "To reduce over a whole pass, use a `Collector` or a `Mean`."
        )
    return meant[0]


def checked_fields(loop: Loop, tree: Tree) -> list[Field]:
    """Return the fields of `tree`. Raises GatherError if they may not be of the latest batch."""
    fields = fields_of(tree)
    if doubt := loop.kinds.doubt(fields, latest_step(loop), loop.has_padding):
        raise GatherError(
            f"{doubt}. If it is of the latest batch alone, pass `step=loader.step`. If batches are "
            f"read ahead, {_NAME_THE_STEP}. For several batches, use a `Collector` or a `Mean`."
        )
    return fields


def latest_loop(log: LoaderLog) -> Loop:
    if log.latest_loop is None:
        raise GatherError("This loader has not been read yet. Make this call in or after its loop.")
    return log.latest_loop


def latest_step(loop: Loop) -> Step:
    """Return the step that the loop is at. Raises GatherError if the caller may be at another."""
    if loop.step is None or loop.has_ended:
        raise GatherError(
            "The loader has no current batch: it has been read to its end, or its loop was left. "
            f"If batches are read ahead, as Lightning does with streams, {_NAME_THE_STEP}."
        )
    if loop.thread != threading.get_ident():
        raise GatherError(
            f"Another thread reads the loader, so it may be ahead of this one: {_NAME_THE_STEP}."
        )
    return loop.step


def named_step(step: Any, log: LoaderLog | None) -> Step:
    """Return what was passed as `step=`. Raises ArgumentError if it is not of that loader."""
    if not isinstance(step, Step):
        raise ArgumentError(f"`step` must be a value of `loader.step`, not {step!r:.80}.")
    if log and step.origin.loader_id != log.id:
        raise ArgumentError("`step` comes from another loader. Pass this loader's own `step`.")
    return step


def is_whole_pass(data: Any, loop: Loop) -> bool:
    """Whether `data` has one row for each row that the loop has yielded."""
    try:
        return any(row_mismatch(split(data, rows), rows) is None for rows in loop.whole_lengths)
    except ArgumentError:  # A list of fields of other lengths. Packing reports it if it matters.
        return False


def _is_batch_of(data: Any, loop: Loop) -> bool:
    step = loop.step
    try:
        return step is not None and loop.kinds.fits(
            fields_of(split(data, step.size, step.collated)), step
        )
    except ArgumentError:  # As above
        return False


def _treatment(loop: Loop) -> object:
    """What a gather for this loop would do to the rows. If two do the same, either will do."""
    group, step = loop.record.group, loop.step
    if group.size == 1 and not loop.has_padding:
        return None
    return group, loop.runs if loop.has_ended else step
