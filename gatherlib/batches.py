"""Packs the user's data for one step, or for a whole pass, without what is padding."""

from gatherlib.errors import GatherError
from gatherlib.loading.steps import Pass, Step
from gatherlib.payload.packing import Keep, Part, misfit, pack
from gatherlib.payload.tree import Tree


def real_rows(tree: Tree, step: Step) -> slice | None:
    """The rows to keep, or None for all."""
    step.origin.check_exact()
    if not step.origin.even_batches:
        return None
    # Checked at every step, so that it fails at the first one and not at the padded last one.
    if problem := misfit(tree, step.size):
        raise GatherError(
            f"With even_batches=True, data needs one row per sample ({step.size}) for the padding "
            f"to be removed, but {problem}. Give values per sample, or use even_batches=False."
        )
    return None if step.rows == step.size else slice(0, step.rows)


def pack_step(tree: Tree, step: Step, keep: Keep = None) -> list[Part]:
    """One part, or none for a filler."""
    rows = real_rows(tree, step)
    direct = None if keep else step.origin.group.direct_device
    return [] if step.filler else [pack(tree, step.place, rows, direct, keep)]


def pack_pass(tree: Tree, record: Pass) -> list[Part]:
    """One part for each real batch, from data with one row per row yielded."""
    record.check_exact()
    record.check_nothing_skipped()
    if problem := misfit(tree, record.rows_yielded):
        raise GatherError(
            f"The loop has ended, so the data must have one row for each row that the loader "
            f"yielded to this rank ({record.rows_yielded}), but {problem}. Gather inside the "
            "loop, or use a `Collector` or a `Mean`. For another loader's data pass `loader=`, "
            "for batches that were read ahead or listed first pass `step=`, and for data of no "
            "loader use `gather`."
        )
    direct = record.group.direct_device
    return [pack(tree, place, rows, direct) for place, rows in record.real_rows()]
