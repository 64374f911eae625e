"""`Mean`: keep a total and a count, and divide once."""

from typing import Any

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.loading.loader import PreparedLoader
from gatherlib.passes.step import Step
from gatherlib.sums import Sums


class Mean(Sums):
    """A weighted mean over one pass of `loader`. The ranks compare its `name`.

    >>> from torch.utils.data import DataLoader
    >>> from gatherlib import prepare
    >>> loader = prepare(DataLoader(range(5), batch_size=2))
    >>> mean = Mean(loader)
    >>> for batch in loader:
    ...     mean.add(batch.sum(), len(batch))
    >>> mean.compute()
    2.0
    """

    takes_each_batch_once = True

    def __init__(self, loader: PreparedLoader[Any], *, name: str | None = None) -> None:
        super().__init__(loader, name=name)

    def add(self, total: Any, count: Any, *, by: Any = None, step: Step | None = None) -> None:  # type: ignore[override]
        """Add the current batch's sum and its weight. It does not communicate.

        Both are scalars, or both have one value per sample, as they must with `by`, which has a key
        for each sample. If batches are read ahead, `step` is the `loader.step` of their batch.
        """
        step = self._adds.admit(step)
        if step is None:
            return
        shapes = [
            (len(x),) if type(x) is list else tuple(getattr(x, "shape", ())) for x in (total, count)
        ]
        is_per_sample = len(shapes[0]) == 1 and (by is not None or step.size in (None, *shapes[0]))
        if shapes[0] != shapes[1] or (shapes[0] and not is_per_sample):
            raise ArgumentError(
                f"`total` and `count` must be two scalars, or have one value per sample each, but "
                f"their shapes are {shapes[0]} and {shapes[1]}. For a mean over all elements, pass "
                "their sum and their number. For sums of any shape, use `Sums`."
            )
        self._add({"total": total, "count": count}, by, step, is_per_sample or by is not None)

    def compute(self, *, partial: bool = False, timeout: float | None = None) -> Any:
        """Return the sum of all totals over the sum of all counts, or `{key: mean}` with `by`.

        The arguments and errors are those of `Collector.gather`.
        """
        sums = super().compute(partial=partial, timeout=timeout)
        if sums and all(isinstance(pair, dict) for pair in sums.values()):
            return {key: _divided(pair, f" for {key!r}") for key, pair in sums.items()}
        return _divided(sums, "")


def _divided(sums: dict[str, Any], which: str) -> float:
    if not sums.get("count", 0):
        raise GatherError(f"The counts{which} add up to 0, so there is no mean. Is the data empty?")
    return float(sums["total"]) / float(sums["count"])
