"""torchmetrics made exact: `adapter` wraps a metric, and `states` merges those of the ranks."""

from gatherlib.integrations.torchmetrics.adapter import exact

__all__ = ["exact"]
