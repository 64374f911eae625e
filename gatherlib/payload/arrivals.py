"""Holds packed batches while they are copied from a device, so that `add` need not wait."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from torch import Tensor

from gatherlib import settings
from gatherlib.groups import devices
from gatherlib.payload.packing import PackedBatch
from gatherlib.payload.tree import Tree

T = TypeVar("T")


class Arrivals(Generic[T]):
    """Batches come out in the order in which they went in, each with its note."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[PackedBatch, T, list[Any]]] = deque()
        self._bytes = 0

    def is_needed_for(self, batch: PackedBatch) -> bool:
        return bool(self._waiting) or Tensor in map(type, batch.buffers)

    def put(self, batch: PackedBatch, note: T, tree: Tree) -> None:
        sources = {x.device for x in tree.values() if isinstance(x, Tensor) and not x.is_cpu}
        self._waiting.append((batch, note, list(map(devices.mark, sources))))
        self._bytes += batch.size

    def take(self, everything: bool) -> Iterator[tuple[PackedBatch, T]]:
        """Yield those that have arrived. It waits only if they hold too much pinned memory."""
        while self._waiting:
            batch, note, events = self._waiting[0]
            while not all(event.query() for event in events):
                if not (
                    everything
                    or (self._bytes > settings.staging_bytes() and len(self._waiting) > 2)
                ):
                    return
                time.sleep(1e-4)
            self._waiting.popleft()
            self._bytes -= batch.size
            buffers: Any = [
                bytearray(x.numpy().data) if isinstance(x, Tensor) else x for x in batch.buffers
            ]
            yield batch._replace(buffers=buffers), note
