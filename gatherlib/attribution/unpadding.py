"""Packs the user's data for one step, or for a whole pass, without what is padding."""

from gatherlib.attribution.loops import Loop
from gatherlib.errors import ArgumentError
from gatherlib.passes.step import Step
from gatherlib.payload.packing import Keep, PackedBatch, pack
from gatherlib.payload.rows import row_mismatch
from gatherlib.payload.tree import Tree


def real_rows(tree: Tree, step: Step) -> slice | None:
    """Return the rows to keep, or None for all. Raises ArgumentError if they cannot be told."""
    if not step.origin.even_batches:
        return None
    # Checked at every step, so that it fails at the first one and not at the padded last one.
    if problem := row_mismatch(tree, step.size):
        raise ArgumentError(
            f"With even_batches=True, data needs one row per sample ({step.size}) for the padding "
            f"to be removed, but {problem}. Give values per sample, or use even_batches=False."
        )
    return None if step.rows == step.size else slice(0, step.rows)


def pack_step(tree: Tree, step: Step, keep: Keep = None) -> list[PackedBatch]:
    """Return one packed batch, or none for a filler."""
    rows = real_rows(tree, step)
    direct = None if keep else step.origin.group.direct_device
    return [] if step.filler else [pack(tree, step.place, rows, direct, keep)]


def pack_pass(tree: Tree, loop: Loop) -> list[PackedBatch]:
    """Return each real batch. Raises ArgumentError unless there is one row per row yielded."""
    loop.record.check_nothing_skipped()
    problem = row_mismatch(tree, loop.rows_yielded)
    if problem and all(row_mismatch(tree, rows) for rows in loop.whole_lengths):
        raise ArgumentError(
            f"The loop has ended, so the data must have one row for each row that the loader "
            f"yielded to this rank ({loop.rows_yielded}), but {problem}. Gather inside the "
            "loop, or use a `Collector` or a `Mean`. For another loader's data pass `loader=`, "
            "for batches that were read ahead or listed first pass `step=`, and for data of no "
            "loader use `gather`."
        )
    direct = loop.record.group.direct_device
    return [pack(tree, place, rows, direct) for place, rows in loop.real_rows()]
