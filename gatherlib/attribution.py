"""Decides which batch, or which pass, the user's data belongs to. It is right, or it refuses."""

import threading
from typing import Any

from gatherlib import engine
from gatherlib.errors import GatherError
from gatherlib.loading import loops
from gatherlib.loading.loader import PreparedLoader, prepared_in
from gatherlib.loading.loops import Loop
from gatherlib.loading.steps import Step
from gatherlib.payload.packing import misfit
from gatherlib.payload.tree import Tree, flatten

_NAME_THE_STEP = "keep `loader.step` with each batch as it is yielded, and pass it as `step=`"


def checked_loader(loader: Any) -> PreparedLoader[Any]:
    prepared = prepared_in(loader)
    if prepared is None:
        raise GatherError(
            f"This needs the loader that `gatherlib.prepare` returned, not a "
            f"{type(loader).__name__}."
        )
    return prepared


def checked_step(step: Any, loader: Any) -> Step:
    """A step that the user has named."""
    if not isinstance(step, Step):
        raise GatherError(f"`step` must be a value of `loader.step`, not {step!r:.80}.")
    if loader is not None and step.origin.loader() is not checked_loader(loader):
        raise GatherError("`step` comes from another loader. Pass this loader's own `step`.")
    step.origin.claimed = True
    return step


def loop_of(loader: Any) -> Loop:
    loop = checked_loader(loader).latest_loop
    if loop is None:
        raise GatherError("This loader has not been read yet. Make this call in or after its loop.")
    return loop


def find_loop(data: Any, timeout: float | None) -> Loop:
    """The loop that `data` comes from. If several could be meant, the ranks compare notes."""
    recent = loops.recent()
    if not recent:
        raise GatherError(
            "No prepared loader has been read. Loop over `gatherlib.prepare(loader)`, or use "
            "`gatherlib.gather` for data that comes from no loader."
        )
    first, *others = recent
    group, first.was_asked = first.record.group, True
    if loops.are_interleaved():
        engine.refuse(
            group,
            "Several prepared loaders are being read side by side, so it is not known whose "
            "batch this is. Say which, with `loader=`.",
            timeout,
        )
    if not others:
        return first
    comparable = [first, *(loop for loop in others if loop.record.group is group)]
    mine = [(fits(data, loop), _treatment(loop)) for loop in comparable]
    notes = engine.share(group, "finding the loader", mine, timeout) if comparable[1:] else [mine]
    fitting = {
        loop: [treatment for _, treatment in column]
        for loop, column in zip(comparable, zip(*notes, strict=False), strict=False)
        if all(it_fits for it_fits, _ in column)
    }
    candidates = _plausible(first, others, list(fitting))
    if not candidates or any(fitting.get(x) != fitting.get(candidates[0]) for x in candidates):
        raise GatherError(
            "This data could belong to more than one prepared loader. Say which, with `loader=`. "
            "To reduce over a whole pass, use a `Collector` or a `Mean`."
        )
    return candidates[-1]


def current_step(loop: Loop) -> Step:
    """The step that the loop is at, which the caller is about to use."""
    step = loop.step
    if step is None or loop.ended:
        raise GatherError(
            "The loader has no current batch: its loop has ended. If batches are read ahead or "
            f"listed first, {_NAME_THE_STEP}."
        )
    if loop.thread != threading.get_ident():
        raise GatherError(
            f"Another thread reads the loader, so it may be ahead of this one: {_NAME_THE_STEP}."
        )
    if loop.steps == 1:
        loop.used_at_first_step = loop.record.claimed = True
    return step


def check_skipped_steps(loop: Loop, tree: Tree) -> None:
    """If steps went by without a gather, the data may be theirs. Refuse where that matters."""
    step = current_step(loop)
    if loop.steps != loop.gathered_step:
        loop.follows_gap, loop.gathered_step = loop.steps > loop.gathered_step + 1, loop.steps
    loop.gathers += 1
    # A plain loop that gathers far less often than it steps is logging, not catching up.
    is_sparse = loop.follows_gap and loop.steps >= max(2 * loop.gathers, 3)
    is_logging = loop.is_plain_for and is_sparse
    if loop.record.has_padding and not (loop.used_at_first_step or is_logging):
        doubt = "The first step of this pass had no gather, so batches may have been read ahead"
    elif loop.follows_gap and (problem := misfit(tree, step.size, scalars=True)):
        doubt = f"The step before had no gather and {problem}, so it may be of other batches"
    else:
        return
    raise GatherError(
        f"{doubt}. If the data is of the latest batch, pass `step=loader.step`. If batches are "
        f"read ahead, {_NAME_THE_STEP}. To gather several batches at once, use a `Collector`."
    )


def _plausible(first: Loop, others: list[Loop], fitting: list[Loop]) -> list[Loop]:
    """The loops that may be meant, given those whose rows the data fits on every rank."""
    if first.ended:
        return fitting or [first]
    # `first` is running, and the others were nested in its current step.
    nested = [loop for loop in fitting if loop is not first]
    if any(loop.record.gathered_whole or not loop.is_settled for loop in nested):
        return fitting
    if not all(loop.is_settled for loop in others):
        return []  # It may be a total of the nested loop, or a batch of it that was listed.
    return [first] if first in fitting or not nested else []


def fits(data: Any, loop: Loop) -> bool:
    """Whether `data` has a row for each row of the current batch, or of the ended pass."""
    step = loop.step
    samples = loop.record.rows_yielded if loop.ended or step is None else step.size
    try:
        return misfit(flatten(data, samples), samples) is None
    except GatherError:  # A list of fields of other lengths. Packing reports it if it matters.
        return False


def _treatment(loop: Loop) -> list[tuple[Any, ...]]:
    """What a gather for this loop would do to the rows. If two do the same, either will do."""
    record, step = loop.record, loop.step
    if record.group.size == 1 and not record.has_padding:
        return []
    if loop.ended or step is None:
        return [(run.real, run.size, run.filler, run.steps) for run in record.runs]
    return [(step.rows, step.size, step.filler, 1)]
