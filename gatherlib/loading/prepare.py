"""`prepare`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from gatherlib.errors import GatherError
from gatherlib.groups import GroupLike, as_group
from gatherlib.loading.accelerated import undo_accelerate
from gatherlib.loading.loader import PreparedLoader, prepared_in
from gatherlib.loading.options import Options

T = TypeVar("T")


def prepare(
    loader: Iterable[T],
    *,
    group: GroupLike = None,
    even_batches: bool = False,
    even_steps: bool = True,
    sharded: bool = False,
    balance: bool = False,
) -> PreparedLoader[T]:
    """Deal the batches of `loader` across the ranks. `loader` itself is left as it is.

    Args:
        loader: A DataLoader, or any other iterable of batches.
        group: The ranks that share the data. By default, all of them.
        even_batches: Pad short batches to the batch size, for static shapes.
        even_steps: Give a filler to each rank that has no batch in the last round.
        sharded: Each rank's loader holds its own part of the data already.
        balance: Let each rank take the next batch when it is free. The model must have no
            collectives, and results must go to a `Collector` or a `Mean`.

    >>> from torch.utils.data import DataLoader
    >>> loader = prepare(DataLoader(range(5), batch_size=2))
    >>> [(batch.tolist(), loader.step.rows) for batch in loader]
    [([0, 1], 2), ([2, 3], 2), ([4], 1)]
    """
    if not isinstance(loader, Iterable):
        raise GatherError(
            f"`prepare` needs a DataLoader or another iterable of batches, not a "
            f"{type(loader).__name__}. Wrap a data set in a DataLoader first."
        )
    earlier = prepared_in(loader)
    if earlier:
        members = earlier.group if group is None else as_group(group)
        original, before = earlier.original, earlier.options
    else:
        members = as_group(group)
        original, before = undo_accelerate(loader, members) or (loader, Options())
    # What was chosen before stays, unless this call chooses otherwise.
    options = replace(
        before,
        even_batches=even_batches or before.even_batches,
        even_steps=even_steps and before.even_steps,
        sharded=sharded or before.sharded,
        balance=balance or before.balance,
    )
    if earlier and (members, options) == (earlier.group, before):
        return earlier
    return PreparedLoader(original, members, options)
