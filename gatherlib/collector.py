"""`Collector`: keep each batch's results, and gather them once."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from gatherlib import batches, engine
from gatherlib.errors import GatherError
from gatherlib.ledger import Ledger
from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.steps import Step
from gatherlib.payload.forms import Layout, agree, common_layout, containers_in
from gatherlib.payload.packing import Parcel, Part, in_pieces, template_of
from gatherlib.payload.tree import Tree, flatten, known_containers

if TYPE_CHECKING:
    from gatherlib.storage.shelf import Shelf


class Collector:
    """The results of one pass over `loader`. No rank waits for another until `gather`.

    Args:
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
        pad_value: Any = None,
        folder: str | os.PathLike[str] | None = None,
        resume: str | None = None,
    ) -> None:
        self._ledger = Ledger("Collector", loader, is_resumable=folder is not None)
        self._group, self._pad_value = self._ledger.group, pad_value
        self._template: Tree = {}
        self._common_layout: Layout = ()
        self._layouts: dict[Layout, Layout] = {}
        self._parts: list[Part] = []
        self._shelf: Shelf | None = None
        if folder is not None:
            from gatherlib.storage import shelf

            self._shelf = shelf.Shelf(self._ledger.loader, folder, resume, pad_value)
            self._common_layout = self._share_layouts(self._shelf.layouts, None)
        elif resume is not None:
            raise GatherError("`resume=` needs `folder=`, the place to resume from.")

    def add(self, data: Any, *, step: Step | None = None) -> None:
        """Keep a copy of the current batch's data, on the CPU. It does not communicate.

        If batches are read ahead, `step` is the `loader.step` of the data's batch.
        """
        step, shelf = self._ledger.admit(step), self._shelf
        if step is None:
            return
        if shelf and step.origin is not shelf.record:
            raise GatherError(
                "A Collector with a folder serves the next loop. Create it just before."
            )
        tree = flatten(data, step.size)
        for part in batches.pack_step(tree, step, "disk" if shelf else "memory"):
            layout = self._layouts.get(part.layout) or self._admit_layout(part.layout, step)
            part = Part(part.place, layout, part.buffers)  # Each layout is held once.
            shelf.put(part, step.fingerprint) if shelf else self._parts.append(part)
        if not self._template:
            self._template = template_of(tree, on_cpu=True)
        self._ledger.enter(step)

    def gather(
        self, dst: int | None = None, *, partial: bool = False, timeout: float | None = None
    ) -> Any:
        """The whole pass in the order of one process, or `[]` if it had no batch.

        Args:
            dst: The one rank of the group that gets the result. The others get None.
            partial: Accept a pass that was left early, or batches that were not added.
            timeout: Seconds to wait for the other ranks. By default, the group's own limit.
        """
        places = sorted(self._share_sizes(partial, timeout)) if self._shelf else []

        def load() -> list[Part]:
            self._ledger.check_complete(partial)
            return self._shelf.loader_of_parts()(places) if self._shelf else self._parts

        return self._run("gather", load, partial, dst=dst, timeout=timeout)

    def pieces(
        self, dst: int | None = None, *, partial: bool = False, timeout: float | None = None
    ) -> Iterator[Any]:
        """Like `gather`, in pieces of about 32 MB. Every rank must iterate to the end."""
        sizes = self._share_sizes(partial, timeout)
        layout = self._share_layouts(lambda: [self._common_layout], timeout)
        load = self._shelf.loader_of_parts() if self._shelf else _loader_of(self._parts)
        for number, places in enumerate(in_pieces(sizes)):
            options = {"dst": dst, "timeout": timeout, "layout": layout}
            yield self._run(f"pieces[{number}]", lambda p=places: load(p), partial, **options)

    def finish(self, *, timeout: float | None = None) -> None:
        """Check that the pass is whole, and see it written, without gathering it."""
        self._share_sizes(False, timeout)

    def _run(
        self, name: str, load: Callable[..., list[Part]], partial: bool, **options: Any
    ) -> Any:
        # A resumed run may have added nothing, and has only the names of its classes.
        stored = known_containers(containers_in(self._common_layout)) if self._shelf else {}
        call = self._ledger.call(name, partial, pad_value=self._pad_value, **options)
        return engine.run(self._group, call, lambda: Parcel(load(), self._template or stored), [])

    def _share_sizes(self, partial: bool, timeout: float | None) -> dict[int, int]:
        """The size of every batch on any rank, by its place."""
        shelf = self._shelf

        def own_sizes() -> dict[int, int]:
            sizes = shelf.sizes() if shelf else {part.place: part.size for part in self._parts}
            self._ledger.check_complete(partial)
            return sizes

        call = self._ledger.call("finish", partial, timeout=timeout)
        shared = engine.share_result(self._group, call, own_sizes)
        sizes = {place: size for of_rank in shared for place, size in of_rank.items()}
        if shelf and not partial:
            engine.share_result(self._group, call, lambda: shelf.finish(len(sizes)))
        return sizes

    def _share_layouts(self, own: Callable[[], Iterable[Layout]], timeout: float | None) -> Layout:
        call = engine.Call("comparing a Collector's fields", timeout=timeout)
        layouts = engine.share_result(
            self._group, call, lambda: common_layout(own(), self._pad_value)
        )
        return common_layout(layouts, self._pad_value)

    def _admit_layout(self, layout: Layout, step: Step) -> Layout:
        """Refuse now, not hours later, a batch that cannot be joined to the earlier ones."""
        forms = agree(
            [self._common_layout or layout, layout],
            self._pad_value,
            lambda texts: f"\n  earlier batches: {texts[0]}\n  step {step.number}: {texts[1]}",
        )
        self._common_layout = tuple(forms.items())
        return self._layouts.setdefault(layout, layout)


def _loader_of(parts: list[Part]) -> Callable[[Iterable[int]], list[Part]]:
    by_place = {part.place: part for part in parts}
    return lambda places: [by_place[place] for place in places if place in by_place]
