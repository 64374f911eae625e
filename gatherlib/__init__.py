"""Exact distributed evaluation: any number of ranks gives what one process gives."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gatherlib.collector import Collector as Collector
    from gatherlib.errors import GatherError as GatherError
    from gatherlib.gathering import gather as gather
    from gatherlib.gathering import gather_for_metrics as gather_for_metrics
    from gatherlib.groups import Group as Group
    from gatherlib.groups import init as init
    from gatherlib.loading.loader import PreparedLoader as PreparedLoader
    from gatherlib.loading.prepare import prepare as prepare
    from gatherlib.loading.steps import Step as Step
    from gatherlib.mean import Mean as Mean
    from gatherlib.payload.tree import Rows as Rows
    from gatherlib.storage.results import Results as Results
    from gatherlib.training.accumulation import accumulate as accumulate
    from gatherlib.training.counting import count_batches as count_batches
    from gatherlib.training.counting import plan_steps as plan_steps

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Collector": "collector",
    "GatherError": "errors",
    "Group": "groups",
    "Mean": "mean",
    "PreparedLoader": "loading.loader",
    "Results": "storage.results",
    "Rows": "payload.tree",
    "Step": "loading.steps",
    "accumulate": "training.accumulation",
    "count_batches": "training.counting",
    "plan_steps": "training.counting",
    "gather": "gathering",
    "gather_for_metrics": "gathering",
    "init": "groups",
    "prepare": "loading.prepare",
}

if not TYPE_CHECKING:
    __all__ = [name for name in _HOMES if name != "Results"]  # That one needs an extra.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gatherlib' has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(f"gatherlib.{_HOMES[name]}"), name))

    def __dir__() -> list[str]:
        return list(_HOMES)
