"""`Sums`: add numbers up over a pass, and over the ranks once."""

import os
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from gatherlib.accumulator import Accumulator
from gatherlib.attribution import unpadding
from gatherlib.errors import ArgumentError, RankMismatchError, by_rank
from gatherlib.exchange import engine
from gatherlib.exchange.headers import Call
from gatherlib.loading.loader import PreparedLoader
from gatherlib.passes.step import Step
from gatherlib.payload import containers, tally
from gatherlib.payload.rows import row_mismatch, split
from gatherlib.payload.tally import Node, Tally
from gatherlib.payload.tree import Path, flatten

if TYPE_CHECKING:
    from gatherlib.storage.sums_store import SumsStore

_BYTES_AT_ONCE = 64 << 20


class Sums(Accumulator):
    """Element-wise sums over one pass of `loader`, in memory that does not grow with the pass.

    Args:
        name: The ranks compare it, so that two `Sums` cannot be mixed up.
        folder: Save the sums there as the pass goes. Every rank must then create its `Sums`, before
            the loop. It may be a Collector's folder.
        resume: A name for what is evaluated, as for a Collector.

    >>> from torch.utils.data import DataLoader
    >>> from gatherlib import prepare
    >>> loader = prepare(DataLoader(range(5), batch_size=2))
    >>> sums = Sums(loader)
    >>> for batch in loader:
    ...     sums.add(batch, by=["odd" if i % 2 else "even" for i in batch])
    >>> sums.compute()
    {'even': tensor(6), 'odd': tensor(4)}
    """

    takes_each_batch_once = False

    def __init__(
        self,
        loader: PreparedLoader[Any],
        *,
        name: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        resume: str | None = None,
    ) -> None:
        super().__init__(loader, name, folder, resume)
        self._tally = Tally()
        self._has_keys: bool | None = None
        self._store: SumsStore | None = None
        if folder is not None:
            from gatherlib.storage import sums_store

            self._store = sums_store.SumsStore(self._loader, folder, resume, name)

    def add(self, data: Any, *, by: Any = None, step: Step | None = None) -> None:
        """Add a nest of numbers, tensors and arrays. It does not communicate, or wait for a device.

        Call it any number of times in a step. Keys are matched by name, and a missing one counts
        as 0. With `by`, which has a key for each sample, `data` has one row for each sample.
        Raises ArgumentError, on this rank, if a field has another shape than it had before.
        """
        if step := self._adds.admit(step):
            self._add(data, by, step, is_per_sample=by is not None)

    def compute(self, *, partial: bool = False, timeout: float | None = None) -> Any:
        """Return the sums on every rank, on the CPU: the nest that was added, or `{key: nest}`.

        Integers are exact, and floats are float64. The arguments and errors are those of
        `Collector.gather`.
        """
        call = self._closing_call("compute", partial, timeout=timeout)
        group, store = self._group, self._store
        own: list[dict[Path, Node]] = []

        def offer() -> tuple[bool | None, dict[Path, Node] | None, list[int]]:
            own.append(store.nodes(is_whole=not partial) if store else self._tally.nodes())
            is_small = tally.size_of(own[0]) * group.size <= _BYTES_AT_ONCE
            return self._has_keys, own[0] if is_small else None, store.places() if store else []

        shared = engine.share_result(group, call, self._checked(call, partial, offer))
        has_keys, tallies, places = zip(*shared, strict=True)
        if {True, False} <= set(has_keys):
            raise RankMismatchError("Some ranks have passed `by=`, and others have not.")
        if store:
            store.close(self._adds.record(), places, is_whole=not partial)
        if None in tallies:
            nodes = self._sum_a_few_ranks_at_a_time(own[0], Call(call.where, timeout=timeout))
        else:
            nodes = tally.merged(tallies, by_rank, RankMismatchError)
        known = (store or self._tally).containers()
        return tally.as_data(nodes, lambda name: known.get(name) or containers.already_loaded(name))

    def _add(self, data: Any, by: Any, step: Step, is_per_sample: bool) -> None:
        if self._has_keys not in (None, by is not None):
            raise ArgumentError("Pass `by=` in every call of `add`, or in none.")
        keys = None if by is None else _keys(by)
        size = len(keys) if keys is not None else step.size
        tree = split(data, size, step.collated) if is_per_sample else flatten(data, _never)
        if keys is not None and (problem := row_mismatch(tree, size)):
            raise ArgumentError(
                f"With `by=`, data needs one row for each key ({size}), but {problem}."
            )
        if step.origin.even_batches and not is_per_sample:
            raise ArgumentError(
                "With even_batches=True, data needs one row per sample for the padding to be "
                "removed. Give values per sample with `by=`, or use even_batches=False."
            )
        real = unpadding.real_rows(tree, step)
        target = (
            None if step.filler else self._store.tally_for(step) if self._store else self._tally
        )
        if target and is_per_sample:
            target.add_rows(tree, keys, real.stop if real else None, step.place)
        elif target:
            target.add(tree, step.place)
        self._has_keys = by is not None
        self._note_added(data, step)

    def _sum_a_few_ranks_at_a_time(self, own: dict[Path, Node], call: Call) -> dict[Path, Node]:
        """Large sums would not fit in memory once for each rank."""
        rank, ranks = self._group.rank, self._group.size
        largest = max(engine.share_result(self._group, call, lambda: tally.size_of(own)))
        at_once = max(_BYTES_AT_ONCE // largest, 1)
        nodes: dict[Path, Node] = {}
        for first in range(0, ranks, at_once):
            offer = own if first <= rank < first + at_once else {}
            offers = engine.share_result(self._group, call, lambda x=offer: x)  # type: ignore[misc]
            nodes = tally.merged([*offers, nodes], _by_rank_or_earlier(ranks), RankMismatchError)
        return nodes


def _by_rank_or_earlier(ranks: int) -> Any:
    def attribute(texts: list[tuple[int, str]]) -> str:
        earlier = "".join(f"\n  earlier ranks: {text}" for rank, text in texts if rank == ranks)
        return earlier + by_rank((rank, text) for rank, text in texts if rank < ranks)

    return attribute


def _keys(by: Any) -> list[Hashable]:
    is_sequence = isinstance(by, (list, tuple)) or getattr(by, "ndim", 0) == 1
    keys = by.tolist() if hasattr(by, "tolist") else by
    keys = list(map(_plain, keys)) if is_sequence else None
    if keys is None or not all(isinstance(key, Hashable) for key in keys):
        raise ArgumentError(
            f"`by` must be a list, array or tensor with a key for each sample, not {by!r:.80}."
        )
    return keys


def _plain(key: Any) -> Any:
    """Two tensors are never one key, even if they are equal."""
    if type(key) is tuple:
        return tuple(map(_plain, key))
    return key.item() if hasattr(key, "item") else key


def _never(container: Any, path: Path) -> bool:
    return False
