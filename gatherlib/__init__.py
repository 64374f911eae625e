"""Exact distributed evaluation: any number of ranks gives what one process gives."""

from gatherlib.collector import Collector
from gatherlib.errors import GatherError
from gatherlib.gathering import gather, gather_for_metrics
from gatherlib.groups import Group, init
from gatherlib.loading.loader import PreparedLoader, prepare
from gatherlib.loading.steps import Step
from gatherlib.mean import Mean
from gatherlib.payload.tree import Rows

__all__ = [
    "Collector",
    "GatherError",
    "Group",
    "Mean",
    "PreparedLoader",
    "Rows",
    "Step",
    "gather",
    "gather_for_metrics",
    "init",
    "prepare",
]
