"""Checks what is logged at the end of an evaluation, where no value can be traced to its batches.

A list or counter of the user's holds one rank's batches. gatherlib cannot join those itself, since
a hook that does so too would then count them twice. So it compares what the ranks have logged.
"""

import warnings
from collections import ChainMap
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gatherlib.errors import RankMismatchError
from gatherlib.integrations.lightning import logs

_IF_IT_IS_MEANT = (
    "If a value is meant to be each rank's own, such as a time, put its name in "
    "`trainer.logs_per_rank`."
)


class Logged(NamedTuple):
    values: list[str]
    """As text, so that NaN equals NaN."""
    reduction: str | None
    """What Lightning does with the ranks' values, or None if each keeps its own."""


class Report(NamedTuple):
    """One rank's."""

    logged: dict[str, Logged]
    keeps_data: bool
    """Whether its steps have changed a list, a counter or a tensor of the user's."""

    def add(self, name: str, value: Any, options: dict[str, Any]) -> None:
        if isinstance(value, Tensor):
            is_synced = options["sync_dist"] and not options["rank_zero_only"]
            new = Logged([], logs.reduction_of(options) if is_synced else None)
            self.logged.setdefault(name, new).values.append(str(float(value)))


def check(reports: Sequence[Report], rank: int) -> None:
    """Raises RankMismatchError if a value is not the one that one device would log."""
    keeps_data = any(report.keeps_data for report in reports)
    differing, multiplied = [], []
    for name, logged in ChainMap(*(report.logged for report in reports)).items():
        first, *others = [report.logged.get(name) for report in reports]
        # The first rank alone often logs what all have computed.
        is_same = all(other == first for other in others) or not any(others)
        is_zero = not any(map(float, logged.values))
        if logged.reduction in (None, "mean") and not is_same:
            differing.append(name)
        elif logged.reduction == "sum" and is_same and not keeps_data and not is_zero:
            multiplied.append(name)
    if multiplied:
        raise RankMismatchError(
            f"{', '.join(multiplied)} is summed over the ranks at the epoch's end, but is the same "
            "on each, and no step has changed a counter of the module. A metric's `compute()` "
            "covers all ranks already, so leave out `reduce_fx`. If it is a rank's own count, "
            "put its name in `trainer.logs_per_rank`."
        )
    found = f"The ranks have logged different values for {', '.join(differing)} at the epoch's end"
    if differing and keeps_data:
        raise RankMismatchError(
            f"{found}. A list or counter of a module or callback holds one rank's batches, so no "
            "such value is that of one device. Call `self.log` in the step, or keep the data in a "
            "torchmetrics metric, or join a list first: `gatherlib.gather(gatherlib.Rows(items))`. "
            f"Log a count with sync_dist=True and reduce_fx='sum'. {_IF_IT_IS_MEANT}"
        )
    if differing and rank == 0:  # Most likely a time, or the memory in use
        warnings.warn(f"{found}. {_IF_IT_IS_MEANT}", stacklevel=1)
