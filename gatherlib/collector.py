"""`Collector`: keep each batch's results, and gather them once."""

from typing import Any

from gatherlib import batches, engine
from gatherlib.ledger import Ledger
from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.steps import Step
from gatherlib.payload.forms import Layout, agree
from gatherlib.payload.packing import Parcel, Part, template_of
from gatherlib.payload.tree import Tree, flatten


class Collector:
    """The results of one pass over `loader`. No rank waits for another until `gather`.

    `pad_value` pads dimensions after the first to a common size: one value, or one per key.

    >>> from torch.utils.data import DataLoader
    >>> from gatherlib import prepare
    >>> loader = prepare(DataLoader(range(3), batch_size=2))
    >>> results = Collector(loader)
    >>> for batch in loader:
    ...     results.add({"double": batch * 2})
    >>> results.gather()
    {'double': tensor([0, 2, 4])}
    """

    def __init__(self, loader: PreparedLoader[Any], *, pad_value: Any = None) -> None:
        self._ledger = Ledger("Collector", loader)
        self._pad_value = pad_value
        self._parts: list[Part] = []
        self._template: Tree = {}
        self._common_layout: Layout = ()

    def add(self, data: Any, *, step: Step | None = None) -> None:
        """Keep a copy of the current batch's data, on the CPU. It does not communicate.

        If batches are read ahead, `step` is the `loader.step` of the data's batch.
        """
        step = self._ledger.admit(step)
        if step is None:
            return
        tree = flatten(data, step.size)
        for part in batches.pack_step(tree, step, keep=True):
            self._keep(part, step)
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

        def make_parcel() -> Parcel:
            self._ledger.check_complete(partial)
            return Parcel(self._parts, self._template)

        options = {"dst": dst, "pad_value": self._pad_value, "timeout": timeout}
        call = self._ledger.call("gather", partial, **options)
        return engine.run(self._ledger.group, call, make_parcel, if_empty=[])

    def _keep(self, part: Part, step: Step) -> None:
        """Refuse now, not hours later, a batch that cannot be joined to the earlier ones."""
        if self._parts and part.layout == self._parts[-1].layout:
            part = part._replace(layout=self._parts[-1].layout)
        else:
            forms = agree(
                [self._common_layout or part.layout, part.layout],
                self._pad_value,
                lambda texts: f"\n  earlier steps: {texts[0]}\n  step {step.number}: {texts[1]}",
            )
            self._common_layout = tuple(forms.items())
        self._parts.append(part)
