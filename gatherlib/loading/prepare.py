"""`prepare`."""

from collections.abc import Iterable
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, TypeVar

from gatherlib.errors import ArgumentError
from gatherlib.groups import Group, GroupLike, as_group
from gatherlib.loading.loader import Options, PreparedLoader

T = TypeVar("T")

# Libraries whose loaders are split already, each with the function that undoes that. They are
# names, so that nothing of a library is imported until one of its loaders is seen.
_UNWRAPPERS = {"accelerate": "gatherlib.integrations.accelerate.unwrapping:unwrap"}


def prepare(
    loader: Iterable[T],
    *,
    group: GroupLike = None,
    even_batches: bool = False,
    even_steps: bool = True,
    sharded: bool = False,
    balance: bool = False,
    split_last: bool = False,
    check_data: bool = True,
) -> PreparedLoader[T]:
    """Return this rank's share of the batches of `loader`, which itself is left as it is.

    Args:
        loader: A DataLoader, or any other iterable of batches.
        group: The ranks that share the data. By default, all of them.
        even_batches: Pad short batches to the batch size, for static shapes.
        even_steps: Give a filler to each rank that has no batch in the last round.
        sharded: Each rank's loader holds its own part of the data already.
        balance: Let each rank take the next batch when it is free. The model must have no
            collectives, and results must go to a `Collector` or a `Mean`.
        split_last: Cut the last batches smaller, so that no rank needs a filler and any reduction
            of your own is exact.
        check_data: Load a few samples before the first pass, to check that the ranks hold the same
            data, or different parts of it with `sharded`.

    Raises:
        ArgumentError: If `loader` is not iterable, or the options do not go with it.

    >>> from torch.utils.data import DataLoader
    >>> loader = prepare(DataLoader(range(5), batch_size=2))
    >>> [(batch.tolist(), loader.step.rows) for batch in loader]
    [([0, 1], 2), ([2, 3], 2), ([4], 1)]
    """
    if not isinstance(loader, Iterable):
        raise ArgumentError(
            f"`prepare` needs a DataLoader or another iterable of batches, not a "
            f"{type(loader).__name__}. Wrap a data set in a DataLoader first."
        )
    earlier = loader if isinstance(loader, PreparedLoader) else None
    if earlier:
        members = earlier.group if group is None else as_group(group)
        original, before = earlier.original, earlier.options
    else:
        members = as_group(group)
        original, before = _unwrapped(loader, members, sharded)
    # What was chosen before stays, unless this call chooses otherwise.
    options = replace(
        before,
        even_batches=even_batches or before.even_batches,
        even_steps=even_steps and before.even_steps,
        sharded=sharded or before.sharded,
        balance=balance or before.balance,
        split_last=split_last or before.split_last,
        check_data=check_data and before.check_data,
    )
    if earlier and (members, options) == (earlier.group, before):
        return earlier
    return PreparedLoader(original, members, options)


def _unwrapped(loader: Any, group: Group, sharded: bool) -> tuple[Any, Options]:
    for cls in type(loader).__mro__:
        if name := _UNWRAPPERS.get(cls.__module__.partition(".")[0]):
            return resolve_name(name)(loader, group, sharded)  # type: ignore[no-any-return]
    return loader, Options()
