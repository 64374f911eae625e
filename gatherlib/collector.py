"""`Collector`: keep each batch's results, and gather them once."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from gatherlib.accumulator import Accumulator
from gatherlib.attribution import unpadding
from gatherlib.errors import ArgumentError
from gatherlib.exchange import engine
from gatherlib.loading.loader import PreparedLoader
from gatherlib.passes.step import Step
from gatherlib.payload.arrivals import Arrivals
from gatherlib.payload.packing import Keep, PackedBatch, RankPayload, in_pieces, template_of
from gatherlib.payload.rows import split
from gatherlib.payload.spec import Layout, agree, common_layout, stored_template
from gatherlib.payload.tree import Tree

if TYPE_CHECKING:
    from gatherlib.storage.store import FolderStore


class Collector(Accumulator):
    """The results of one pass over `loader`. No rank waits for another until `gather`.

    Args:
        name: The ranks compare it, so that two Collectors cannot be mixed up.
        pad_value: Pads dimensions after the first to a common size. One value, or one per key.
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
        folder: str | os.PathLike[str] | None = None,
        resume: str | None = None,
    ) -> None:
        super().__init__(loader, name, folder, resume)
        self._pad_value = pad_value
        self._template: Tree = {}
        self._common_layout: Layout = ()
        self._layouts: dict[Layout, Layout] = {}
        self._batches: list[PackedBatch] = []
        self._arrivals: Arrivals[int] = Arrivals()
        self._store: FolderStore | None = None
        if folder is not None:
            from gatherlib.storage import store

            self._store = store.FolderStore(self._loader, folder, resume, pad_value)
            self._common_layout = self._share_layouts(self._store.layouts, None)
            self._store.ask_for_the_next_pass()

    def add(self, data: Any, *, step: Step | None = None) -> None:
        """Keep a copy of the current batch's data, on the CPU. It does not communicate.

        If batches are read ahead, `step` is the `loader.step` of the data's batch. Raises
        ArgumentError, on this rank, if the data cannot be joined to that of the earlier batches.
        """
        step, store = self._adds.admit(step), self._store
        if step is None:
            return
        is_stored = store is not None and not step.filler and store.has(step)
        tree = split(data, step.size, step.collated)
        keep: Keep = "disk" if store else "memory"
        for batch in [] if is_stored else unpadding.pack_step(tree, step, keep):
            layout = self._layouts.get(batch.layout) or self._admit_layout(batch.layout, step)
            batch = PackedBatch(batch.place, layout, batch.buffers)  # Each layout is held once.
            if self._arrivals.is_needed_for(batch):
                self._arrivals.put(batch, step.fingerprint, tree)
            else:
                self._keep(batch, step.fingerprint)
        # A script may end after its last `add`, and the folder must then be whole.
        self._keep_arrived(everything=bool(store) and step.origin.is_complete)
        if not self._template:
            self._template = template_of(tree, on_cpu=True)
        self._note_added(data, step)

    def gather(
        self, dst: int | None = None, *, partial: bool = False, timeout: float | None = None
    ) -> Any:
        """Return the whole pass in the order of one process, or `[]` if it had no batch.

        Args:
            dst: The one rank of the group that gets the result. The others get None.
            partial: Accept a pass that was left early, or batches that were not added.
            timeout: Seconds to wait for the other ranks. By default, the group's own limit.

        Raises:
            GatherError: On every rank, if a batch was missed or added twice on any.
        """
        places = sorted(self._share_sizes(partial, timeout)) if self._store else []

        def load() -> list[PackedBatch]:
            self._keep_arrived(everything=True)
            return self._store.batch_reader()(places) if self._store else self._batches

        return self._run("gather", load, partial, dst=dst, timeout=timeout)

    def pieces(
        self, dst: int | None = None, *, partial: bool = False, timeout: float | None = None
    ) -> Iterator[Any]:
        """Like `gather`, in pieces of about 32 MB. Every rank must iterate to the end."""
        sizes = self._share_sizes(partial, timeout)
        layout = self._share_layouts(lambda: [self._common_layout], timeout)
        load = self._store.batch_reader() if self._store else _reader_of(self._batches)
        for number, places in enumerate(in_pieces(sizes)):
            options = {"dst": dst, "timeout": timeout, "layout": layout}
            yield self._run(f"pieces[{number}]", lambda p=places: load(p), partial, **options)

    def finish(self, *, timeout: float | None = None) -> None:
        """Check that the pass is whole, and see it written, without gathering it."""
        self._share_sizes(False, timeout)

    def _keep(self, batch: PackedBatch, fingerprint: int) -> None:
        self._store.put(batch, fingerprint) if self._store else self._batches.append(batch)

    def _keep_arrived(self, everything: bool) -> None:
        for batch, fingerprint in self._arrivals.take(everything):
            self._keep(batch, fingerprint)

    def _run(
        self, name: str, load: Callable[..., list[PackedBatch]], partial: bool, **options: Any
    ) -> Any:
        # A resumed run may have added nothing, and has only the names of its classes.
        stored = stored_template(self._common_layout) if self._store else {}
        call = self._closing_call(name, partial, pad_value=self._pad_value, **options)
        make = self._checked(call, partial, lambda: RankPayload(load(), self._template or stored))
        return engine.run(self._group, call, make, [])

    def _share_sizes(self, partial: bool, timeout: float | None) -> dict[int, int]:
        """The size of every batch on any rank, by its place."""
        store = self._store

        def written_and_checked() -> dict[int, int]:
            # What was added goes to disk first, even if a check then fails.
            self._keep_arrived(everything=True)
            sizes = store.sizes() if store else {x.place: x.size for x in self._batches}
            return self._checked(call, partial, lambda: sizes)()

        call = self._closing_call("finish", partial, timeout=timeout)
        shared = engine.share_result(self._group, call, written_and_checked)
        sizes = {place: size for of_rank in shared for place, size in of_rank.items()}
        if store and not partial:
            engine.share_result(
                self._group, call, lambda: store.finish(self._adds.record(), len(sizes))
            )
        return sizes

    def _share_layouts(self, own: Callable[[], Iterable[Layout]], timeout: float | None) -> Layout:
        call = engine.Call("comparing a Collector's fields", timeout=timeout)
        layouts = engine.share_result(
            self._group, call, lambda: common_layout(own(), self._pad_value)
        )
        return common_layout(layouts, self._pad_value)

    def _admit_layout(self, layout: Layout, step: Step) -> Layout:
        """Refuse now, not hours later, a batch that cannot be joined to the earlier ones."""
        specs = agree(
            [self._common_layout or layout, layout],
            self._pad_value,
            lambda texts: f"\n  earlier batches: {texts[0]}\n  step {step.number}: {texts[1]}",
            ArgumentError,
        )
        self._common_layout = tuple(specs.items())
        return self._layouts.setdefault(layout, layout)


def _reader_of(batches: list[PackedBatch]) -> Callable[[Iterable[int]], list[PackedBatch]]:
    by_place = {batch.place: batch for batch in batches}
    return lambda places: [by_place[place] for place in places if place in by_place]
