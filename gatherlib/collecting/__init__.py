"""The `collector`. It keeps its batches in a `memory_store`, or in a folder through `storage`."""

from gatherlib.collecting.collector import Collector

__all__ = ["Collector"]
