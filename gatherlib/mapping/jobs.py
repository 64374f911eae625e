"""What `map_batches` does with each batch: for a loader, and for items."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, default_collate

from gatherlib.collecting import Collector
from gatherlib.errors import ArgumentError, GatherError
from gatherlib.exchange import engine
from gatherlib.groups import Group
from gatherlib.loading.checks import same_data
from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.prepare import prepare
from gatherlib.loading.sources import fingerprint, random_state, samplers, seeding
from gatherlib.mapping.items import Items, checksum
from gatherlib.passes import labels
from gatherlib.passes.labels import Label
from gatherlib.passes.seeds import pass_seed, short_seed
from gatherlib.passes.step import Step
from gatherlib.payload import containers
from gatherlib.payload.padding import padding_of
from gatherlib.payload.rows import Collated, field_lists_in, row_mismatch, split
from gatherlib.payload.tree import Tree, flatten

if TYPE_CHECKING:
    from gatherlib.storage.item_store import ItemStore


class Keeping(NamedTuple):
    """The options that go to the Collector."""

    pad_value: Any
    pad_side: Any
    folder: Any
    resume: str | None


class Job(ABC):
    loader: PreparedLoader[Any]
    results: "_Results"
    unit: str
    total: int | None
    resumed: int
    units_per_batch = 1

    @abstractmethod
    def do(self, function: Callable[[Any], Any], batch: Any, step: Step) -> None:
        """Run `function` under the batch's seed, and keep what it returns."""

    @abstractmethod
    def indices(self, step: Step) -> list[Any] | None:
        """Return which of the user's items the step has."""

    @abstractmethod
    def gather(self, dst: int | None) -> Any: ...


class LoaderJob(Job):
    unit = "batches"

    def __init__(self, loader: PreparedLoader[Any], keeping: Keeping, cleanup: ExitStack) -> None:
        self.loader, self.results = loader, _Results(loader, **keeping._asdict())
        cleanup.callback(self.results.close)
        self.resumed = len(loader.next_resume.stored) if loader.next_resume else 0
        is_known = samplers.is_indexed(loader.original) and not loader.sharded
        self.total = loader.strategy.source.length() if is_known else None

    def do(self, function: Callable[[Any], Any], batch: Any, step: Step) -> None:
        if isinstance(batch, str) and not isinstance(self.loader.original, DataLoader):
            raise ArgumentError(
                "The data was taken for a loader, but it yields strings, not batches. To batch "
                "them, pass `batch_size=`."
            )
        seeding.seed_all(step.seed)
        self.results.add(function(batch), step=step)

    def indices(self, step: Step) -> list[Any] | None:
        return step.indices

    def gather(self, dst: int | None) -> Any:
        return self.results.gather(dst)


class ItemJob(Job):
    """Its loader deals positions in the list of the items that are still to do."""

    unit = "items"

    def __init__(
        self,
        data: Any,
        batch_size: int,
        sort_by: Callable[[Any], Any] | None,
        collate: Callable[[list[Any]], Any] | None,
        group: Group,
        cleanup: ExitStack,
    ) -> None:
        self._data, self._sort_by, self._collate = data, sort_by, collate
        self._group, self._cleanup = group, cleanup
        self.units_per_batch, self.total = batch_size, len(data)
        self._store: ItemStore | None = None

    def start(self, keeping: Keeping, balance: bool, check_data: bool) -> None:
        """Find out what there is to do, and in which order. Every rank must call."""
        sharers = [x for x in (self._group, self._group.peers) if x and x.size > 1]
        what = f"{fingerprint.describe(self._data)}, batch_size={self.units_per_batch}"
        what += ", sorted" * bool(self._sort_by)
        for group in sharers:
            same_data.check(group, "map_batches", lambda: what, DataLoader(self._data), check_data)
        state = random_state.torch_state()
        self._seed = engine.from_first(sharers, "map_batches", lambda: pass_seed(state))
        if keeping.folder is not None:
            self._open_folder(keeping)
        self._items = Items(self._data, self._group, self._seed)
        # With the first item in it, calls on different chunks of a list draw different numbers.
        first = self._items.checksums(np.arange(min(len(self._data), 1)))
        self._batch_seed = self._seed + int(first.sum())
        self._to_do = self._not_stored(self._store) if self._store else np.arange(len(self._data))
        self.resumed = len(self._data) - len(self._to_do)
        # Batches that are done are whole, so cutting the rest gives an unbroken run's batches.
        if self._sort_by:
            self._to_do = self._items.longest_first(self._to_do, self._sort_by)
        positions: Any = range(len(self._to_do))
        batches = DataLoader(positions, self.units_per_batch, collate_fn=list)
        self.loader = prepare(batches, group=self._group, balance=balance, check_data=False)
        options = keeping._replace(folder=None, resume=None) if self._store else keeping
        self.results = _Results(self.loader, **options._asdict())
        self.results.hold_items(len(self._data), self._store)

    def do(self, function: Callable[[Any], Any], batch: Any, step: Step) -> None:
        indices = self._to_do[batch[0] : batch[-1] + 1]
        listed = indices.tolist()
        # By the first item and not the place, which a resume changes. A filler has a spare seed.
        seed = short_seed(self._batch_seed, ~step.place if step.filler else listed[0])
        items = self._items.load(listed)
        label = Label(0, indices.tobytes(), b"".join(map(checksum, items)) if self._store else b"")
        seeding.seed_all(seed)
        if self._collate is None:
            output = function(items)
            tree = flatten(output, partial(_holds_rows, len(listed)), containers.of_stateless)
        else:  # A list may now be one that `collate_fn` has made of a sample's fields.
            batch = self._collate(items)
            is_default = self._collate is default_collate
            lists = field_lists_in(batch) if is_default else frozenset()
            is_typical = len(listed) == self.units_per_batch or step.place == 0
            output = function(batch)
            tree = split(output, len(listed), Collated(lists, (), is_default, is_typical))
        self.results.add_rows(output, tree, step, label)

    def indices(self, step: Step) -> list[Any]:
        return self._to_do[step.indices].tolist()  # type: ignore[no-any-return]

    def gather(self, dst: int | None) -> Any:
        return self.results.gather(dst, order="dataset")

    def _open_folder(self, keeping: Keeping) -> None:
        from gatherlib.storage.item_store import ItemStore

        padding = padding_of(keeping.pad_value, keeping.pad_side)
        padding.check()
        self._store = ItemStore(self._group, keeping.folder, keeping.resume, padding)
        self._cleanup.callback(self._store.close)
        self._seed = self._seed if self._store.seed is None else self._store.seed

    def _not_stored(self, store: "ItemStore") -> Any:
        count = len(self._data)
        stored, checksums = store.stored_items(count)
        is_same = self._items.checksums(stored) == checksums
        outdated = stored[~is_same].tolist()
        engine.confirmed(
            self._group, "map_batches", lambda: store.begin(self._seed, count, outdated)
        )
        is_missing = np.ones(count, bool)
        is_missing[stored[is_same]] = False
        return np.flatnonzero(is_missing)


class _Results(Collector):
    """A Collector that can also keep rows under the indices of items."""

    def hold_items(self, count: int, store: "ItemStore | None") -> None:
        self._count = count
        if store:
            self._use_folder(store)

    def add_rows(self, output: Any, tree: Tree, step: Step, label: Label) -> None:
        if problem := row_mismatch(tree, step.size):
            raise ArgumentError(
                f"It must return one row for each item ({step.size}), but {problem}. For several "
                "values of an item, return a list with a list for each item."
            )
        self._adds.admit(step)
        self._add(output, tree, step, label)

    def close(self) -> None:
        if self._folder:
            self._folder.close()

    def flush(self) -> None:
        self._flush()

    def _rows(self, indices: Any) -> Any:
        rows = labels.latest_rows(indices, self._count)
        if len(rows) and rows.min() < 0:
            raise GatherError(f"Item {rows.argmin()} has no result. Run again to compute it.")
        return rows


def _holds_rows(items: int, value: Any, _: object) -> bool:
    """Any list does, and a tuple of a number or string for each item."""
    is_column = type(value) is tuple and len(value) == items
    return isinstance(value, list) or (is_column and all(map(np.isscalar, value)))
