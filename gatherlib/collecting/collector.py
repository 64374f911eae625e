"""`Collector`: keep each batch's results, and gather them once."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from gatherlib.accumulator import Accumulator
from gatherlib.attribution import unpadding
from gatherlib.collecting.memory_store import MemoryStore
from gatherlib.errors import ArgumentError
from gatherlib.exchange import engine
from gatherlib.exchange.headers import Call
from gatherlib.loading.loader import PreparedLoader
from gatherlib.passes import labels
from gatherlib.passes.labels import Label
from gatherlib.passes.step import Step
from gatherlib.payload.arrivals import Arrivals
from gatherlib.payload.columns import Columns, rows_by_place
from gatherlib.payload.packing import PackedBatch, RankPayload, in_pieces, template_of
from gatherlib.payload.padding import padding_of
from gatherlib.payload.rows import split
from gatherlib.payload.spec import Layout, agree, common_layout, stored_template
from gatherlib.payload.tree import Tree, show

if TYPE_CHECKING:
    from gatherlib.storage.folder import OpenFolder

_REORDERED_BYTES = 64 << 20  # Columns are put in order by a second copy, which is kept this small.


class Collector(Accumulator):
    """The results of one pass over `loader`. No rank waits for another until `gather`.

    Args:
        name: The ranks compare it, so that two Collectors cannot be mixed up.
        pad_value: Pads dimensions after the first to a common size. One value, or one per key.
        pad_side: "right" or "left": where that padding goes. One side, or one per key.
        folder: Keep the results there, and not in memory. Every rank must then create its
            Collector, before the loop.
        resume: A name for what is evaluated. If `folder` has results of that name, the loop skips
            their batches.

    >>> from torch.utils.data import DataLoader
    >>> from gatherlib import prepare
    >>> loader = prepare(DataLoader(range(3), batch_size=2))
    >>> results = Collector(loader)
    >>> for batch in loader:
    ...     results.add({"double": batch * 2})
    >>> results.gather()
    {'double': tensor([0, 2, 4])}
    """

    def __init__(
        self,
        loader: PreparedLoader[Any],
        *,
        name: str | None = None,
        pad_value: Any = None,
        pad_side: Any = "right",
        folder: str | os.PathLike[str] | None = None,
        resume: str | None = None,
    ) -> None:
        super().__init__(loader, name, folder, resume)
        self._padding = padding_of(pad_value, pad_side)
        self._padding.check()
        self._template: Tree = {}
        self._common_layout: Layout = ()
        self._layouts: dict[Layout, Layout] = {}
        self._arrivals: Arrivals[Label] = Arrivals()
        self._memory = MemoryStore()
        self._folder: OpenFolder | None = None
        if folder is not None:
            from gatherlib.storage.pass_store import PassStore

            store = PassStore(self._loader, folder, resume, self._padding)
            self._use_folder(store)
            store.ask_for_the_next_pass()

    def add(self, data: Any, *, step: Step | None = None) -> None:
        """Keep a copy of the current batch's data, on the CPU. It does not communicate.

        If batches are read ahead, `step` is the `loader.step` of the data's batch. Raises
        ArgumentError, on this rank, if the data cannot be joined to that of the earlier batches.
        """
        if step := self._adds.admit(step):
            self._add(data, split(data, step.size, step.collated), step, step.label())

    def gather(
        self,
        dst: int | None = None,
        *,
        order: str = "loader",
        partial: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Return the whole pass, or `[]` if it had no batch.

        Args:
            dst: The one rank of the group that gets the result. The others get None.
            order: "loader" is the order of one process. "dataset" sorts the rows by their indices
                in the data set, and needs one row per sample.
            partial: Accept a pass that was left early, or batches that were not added.
            timeout: Seconds to wait for the other ranks. By default, the group's own limit.

        Raises:
            GatherError: On every rank, if a batch was missed or added twice on any.
        """
        call = self._closing_call("gather", partial, dst=dst, timeout=timeout)
        first = call._replace(where=call.where + f", with order={order!r}" * (order != "loader"))
        offer = self._indices if order == "dataset" else lambda: self._column_sizes(order, partial)
        offers = self._share(first, self._checked(call, partial, offer))
        if order == "loader" and _are_small_columns(offers):
            places, counts, _ = zip(*offers, strict=True)
            own = self._memory.columns
            whole = [own.as_one_batch(self._group.rank)] if own else []
            return self._run(call._replace(rows=rows_by_place(places, counts)), lambda: whole)
        if order == "dataset":
            indices = {place: own for of_rank in offers for place, own in of_rank.items()}
            call = call._replace(
                rows=self._rows(labels.joined(indices[x] for x in sorted(indices)))
            )
        if self._folder is None:
            return self._run(call, self._memory.all_batches)
        sizes, load = self._share_sizes(partial, timeout), self._folder.batch_reader()
        return self._run(call, lambda: load(sorted(sizes)))

    def pieces(
        self, dst: int | None = None, *, partial: bool = False, timeout: float | None = None
    ) -> Iterator[Any]:
        """Like `gather`, in pieces of about 32 MB. Every rank must iterate to the end."""
        sizes = self._share_sizes(partial, timeout)
        layout = self._share_layouts(lambda: [self._common_layout], timeout)
        load = self._store.batch_reader()
        for number, places in enumerate(in_pieces(sizes)):
            options = {"dst": dst, "timeout": timeout, "layout": layout}
            call = self._closing_call(f"pieces[{number}]", partial, **options)
            yield self._run(call, lambda p=places: load(p))  # type: ignore[misc]

    def finish(self, *, timeout: float | None = None) -> None:
        """Check that the pass is whole, and see it written, without gathering it."""
        self._share_sizes(False, timeout)

    @property
    def _store(self) -> "MemoryStore | OpenFolder":
        return self._folder or self._memory

    def _use_folder(self, folder: "OpenFolder") -> None:
        self._folder = folder
        with folder.closing_on_failure():
            self._common_layout = self._share_layouts(folder.layouts, None)

    def _add(self, data: Any, tree: Tree, step: Step, label: Label) -> None:
        if step.filler or not self._memory.put_in_columns(tree, step.place, label):
            self._pack(tree, step, label)
        self._note_added(data, step)

    def _pack(self, tree: Tree, step: Step, label: Label) -> None:
        folder, memory = self._folder, self._memory
        is_stored = folder is not None and not step.filler and folder.has(step)
        packed = (
            [] if is_stored else unpadding.pack_step(tree, step, "disk" if folder else "memory")
        )
        for batch in packed:
            is_first = not self._layouts
            layout = self._layouts.get(batch.layout) or self._admit_layout(batch.layout, step)
            batch = PackedBatch(batch.place, layout, batch.buffers)  # Each layout is held once.
            if self._arrivals.is_needed_for(batch):
                self._arrivals.put(batch, label, tree)
                continue
            if is_first and not (folder or step.origin.even_batches):
                memory.columns = Columns(layout)
                if memory.put_in_columns(tree, step.place, label):
                    continue
                memory.columns = None
            self._store.put(batch, label)
        # A script may end after its last `add`, and the folder must then be whole.
        self._keep_arrived(everything=bool(folder) and step.origin.is_complete)
        if not self._template:
            self._template = template_of(tree, on_cpu=True)

    def _keep_arrived(self, everything: bool) -> None:
        for batch, label in self._arrivals.take(everything):
            self._store.put(batch, label)

    def _flush(self) -> None:
        self._keep_arrived(everything=True)
        if self._folder:
            self._folder.flush()

    def _indices(self) -> dict[int, bytes]:
        return {at: self._checked_indices(x, layout) for at, x, layout in self._store.labels()}

    def _column_sizes(self, order: str, partial: bool) -> tuple[Any, Any, int] | None:
        """The places, rows and bytes of this rank's columns, if they hold all its batches."""
        if order != "loader":
            raise ArgumentError(f"`order` must be 'loader' or 'dataset', not {order!r:.80}.")
        columns = self._memory.columns
        if self._folder or self._memory.batches or partial:
            return None
        return (columns.places, columns.rows, columns.size) if columns else ([], [], 0)

    def _checked_indices(self, label: Label, layout: Layout) -> bytes:
        samples, fields = len(label.indices) // 8, [x for x in layout if x[1].buffers]
        if self._loader.sharded or (not samples and any(spec.rows for _, spec in fields)):
            raise ArgumentError(
                "order='dataset' needs each sample's index in the whole data set. A stream, "
                "sharded data, keys that are no integers and a folder of format 1 have none. Add "
                "an id to the results, and sort by that."
            )
        for path, spec in fields:
            if spec.rows != samples:
                raise ArgumentError(
                    f"order='dataset' needs one row per sample, but {show(path)} has {spec.rows} "
                    f"for a batch of {samples}. For several values per sample, use `Rows`."
                )
        return label.indices

    def _rows(self, indices: Any) -> Any:
        """The rows of the result, given each row's index."""
        return np.argsort(indices, kind="stable")

    def _share(self, call: Call, compute: Callable[[], Any]) -> list[Any]:
        def written_and_computed() -> Any:
            self._flush()  # What was added goes to disk first, even if a check then fails.
            return compute()

        return engine.share_result(self._group, call._replace(dst=None), written_and_computed)

    def _run(self, call: Call, load: Callable[[], list[PackedBatch]]) -> Any:
        # A resumed run may have added nothing, and has only the names of its classes.
        template = self._template or stored_template(self._common_layout)
        call = call._replace(padding=self._padding, may_wait_long=False)
        return engine.run(self._group, call, lambda: RankPayload(load(), template), [])

    def _share_sizes(self, partial: bool, timeout: float | None) -> dict[int, int]:
        """The size of every batch on any rank, by its place."""
        call, folder = self._closing_call("finish", partial, timeout=timeout), self._folder
        shared = self._share(call, self._checked(call, partial, self._store.sizes))
        sizes = {place: size for of_rank in shared for place, size in of_rank.items()}
        if folder and not partial:
            self._share(call, lambda: folder.finish(self._adds.record(), len(sizes)))
        return sizes

    def _share_layouts(self, own: Callable[[], Iterable[Layout]], timeout: float | None) -> Layout:
        call = Call("comparing a Collector's fields", timeout=timeout)
        layouts = engine.share_result(
            self._group, call, lambda: common_layout(own(), self._padding)
        )
        return common_layout(layouts, self._padding)

    def _admit_layout(self, layout: Layout, step: Step) -> Layout:
        """Refuse now, not hours later, a batch that cannot be joined to the earlier ones."""
        specs = agree(
            [self._common_layout or layout, layout],
            self._padding,
            lambda texts: f"\n  earlier batches: {texts[0]}\n  step {step.number}: {texts[1]}",
            ArgumentError,
        )
        self._common_layout = tuple(specs.items())
        return self._layouts.setdefault(layout, layout)


def _are_small_columns(sizes: list[Any]) -> bool:
    return None not in sizes and sum(size for _, _, size in sizes) <= _REORDERED_BYTES
