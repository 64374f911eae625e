"""Checks what is logged at the end of an evaluation, where no value can be traced to its batches.

A list or counter of the user's holds one rank's batches. gatherlib cannot join those itself, since
a hook that does so too would then count them twice. So it compares what the ranks have logged.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gatherlib.errors import RankMismatchError
from gatherlib.integrations.lightning import logs


class Logged(NamedTuple):
    value: str
    """As text, so that NaN equals NaN."""
    reduction: str | None
    """What Lightning does with the ranks' values, or None if each keeps its own."""


class Report(NamedTuple):
    """One rank's."""

    logged: dict[str, Logged]
    keeps_data: bool
    """Whether its steps have changed a list, a counter or a tensor of the user's."""

    def add(self, name: str, value: Any, options: dict[str, Any]) -> None:
        if isinstance(value, Tensor) and not options["rank_zero_only"]:
            reduction = logs.reduction_of(options) if options["sync_dist"] else None
            self.logged[name] = Logged(str(float(value)), reduction)


def check(reports: Sequence[Report], rank: int) -> None:
    """Raises RankMismatchError if a value is not the one that one device would log."""
    keeps_data = any(report.keeps_data for report in reports)
    differing, multiplied = [], []
    for name, first in reports[0].logged.items():
        is_same = all(report.logged.get(name, first) == first for report in reports)
        if first.reduction in (None, "mean") and not is_same:
            differing.append(name)
        elif first.reduction == "sum" and is_same and float(first.value) and not keeps_data:
            multiplied.append(name)
    if multiplied:
        raise RankMismatchError(
            f"{', '.join(multiplied)} is summed over the ranks at the epoch's end, but is the same "
            "on each, and no step has changed a counter of the module. A metric's `compute()` "
            "covers all ranks already, so leave out `reduce_fx`. Keep a rank's own counter as an "
            "attribute of the module."
        )
    found = f"The ranks have logged different values for {', '.join(differing)} at the epoch's end"
    if differing and keeps_data:
        raise RankMismatchError(
            f"{found}. A list or counter of a module or callback holds one rank's batches, so no "
            "such value is that of one device. Call `self.log` in the step, or keep the data in a "
            "torchmetrics metric, or join a list first: `gatherlib.gather(gatherlib.Rows(items))`. "
            "Log a count with sync_dist=True and reduce_fx='sum', and a value that is meant to be "
            "one rank's, such as a time, with rank_zero_only=True."
        )
    if differing and rank == 0:  # Most likely a time, or the memory in use
        warnings.warn(f"{found}. If that is meant, pass rank_zero_only=True.", stacklevel=1)
