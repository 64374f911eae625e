"""Exact distributed evaluation: any number of ranks gives what one process gives.

`gathering`, `collecting`, `sums`, `mean`, `mapping` and `training` hold the public calls. Below,
`loading` deals the batches, `attribution` says which batch data is of, and `exchange` moves it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gatherlib.collecting import Collector as Collector
    from gatherlib.errors import ArgumentError as ArgumentError
    from gatherlib.errors import GatherError as GatherError
    from gatherlib.errors import RankLostError as RankLostError
    from gatherlib.errors import RankMismatchError as RankMismatchError
    from gatherlib.gathering import gather as gather
    from gatherlib.gathering import gather_for_metrics as gather_for_metrics
    from gatherlib.groups import Group as Group
    from gatherlib.groups import init as init
    from gatherlib.loading.loader import PreparedLoader as PreparedLoader
    from gatherlib.loading.prepare import prepare as prepare
    from gatherlib.mapping import map_batches as map_batches
    from gatherlib.mean import Mean as Mean
    from gatherlib.passes.step import Step as Step
    from gatherlib.payload.rows import Rows as Rows
    from gatherlib.storage.results import Results as Results
    from gatherlib.sums import Sums as Sums
    from gatherlib.training.accumulation import accumulate as accumulate
    from gatherlib.training.counting import count_batches as count_batches
    from gatherlib.training.counting import plan_steps as plan_steps

# Imported on first use, so that the command line starts without torch.
_NAMES = {
    "collecting": ["Collector"],
    "errors": ["ArgumentError", "GatherError", "RankLostError", "RankMismatchError"],
    "gathering": ["gather", "gather_for_metrics"],
    "groups": ["Group", "init"],
    "loading.loader": ["PreparedLoader"],
    "loading.prepare": ["prepare"],
    "mapping": ["map_batches"],
    "mean": ["Mean"],
    "passes.step": ["Step"],
    "payload.rows": ["Rows"],
    "storage.results": ["Results"],
    "sums": ["Sums"],
    "training.accumulation": ["accumulate"],
    "training.counting": ["count_batches", "plan_steps"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = [name for name in _HOMES if name != "Results"]  # That one needs an extra.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gatherlib' has no attribute {name!r}")
        return globals().setdefault(name, getattr(import_module(f"gatherlib.{_HOMES[name]}"), name))

    def __dir__() -> list[str]:
        return list(_HOMES)
