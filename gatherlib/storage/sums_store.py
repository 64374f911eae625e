"""Where a `Sums` with a folder keeps its sums.

Each batch file holds the sums of a stretch of batches, in its last row. Its other rows only say
that their batches are counted. A file is whole or absent, so no batch is half counted.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gatherlib.errors import GatherError
from gatherlib.exchange import engine
from gatherlib.loading.loader import PreparedLoader
from gatherlib.passes.labels import Label
from gatherlib.passes.record import Pass
from gatherlib.passes.step import Step
from gatherlib.payload import tally
from gatherlib.payload.codecs import json_rows
from gatherlib.payload.containers import Container
from gatherlib.payload.packing import PackedBatch, pack
from gatherlib.payload.padding import NO_PADDING
from gatherlib.payload.tally import Node, Tally
from gatherlib.payload.tree import Path as FieldPath
from gatherlib.storage.pass_store import PassStore

_DELAY_SECONDS = 1.0
_BYTES_PER_SECOND = 100_000  # Large sums are written less often.


class SumsStore:
    """Every rank creates one. It makes the loader's next pass skip what is stored."""

    def __init__(
        self, loader: PreparedLoader[Any], folder: Any, key: str | None, name: str | None
    ) -> None:
        own = Path(folder) / ("sums" if name is None else f"sums-{quote(name, safe='')}")
        self._group, self._folder = loader.group, PassStore(loader, own, key, NO_PADDING)
        self._written: dict[FieldPath, Node] = {}
        self._places: list[int] = []
        self._containers: dict[str, Container] = {}
        engine.confirmed(self._group, "reading stored sums", self._read)
        self._stretch, self._batches = Tally(), dict[int, int]()
        self._latest, self._due = -1, time.monotonic() + _DELAY_SECONDS
        self._folder.ask_for_the_next_pass()

    def tally_for(self, step: Step) -> Tally | None:
        """Return what to add this step's data to, or None if the folder has that batch."""
        if self._folder.has(step):
            return None
        if step.place not in self._batches:  # So the steps before it have had all their data.
            if step.number <= self._latest:
                raise GatherError(
                    "A `Sums` with a folder needs its batches in the order of the pass."
                )
            if time.monotonic() > self._due:
                self._write()
            self._batches[step.place], self._latest = step.fingerprint, step.number
        return self._stretch

    def nodes(self, is_whole: bool) -> dict[FieldPath, Node]:
        """Return all that this rank answers for. After a whole pass, that is then on disk."""
        if is_whole:  # Otherwise the latest step may have been left between two adds.
            self._write()
        return _sum([self._written, self._stretch.nodes()])

    def places(self) -> list[int]:
        return [*self._places, *self._batches]

    def containers(self) -> dict[str, Container]:
        return self._containers | self._stretch.containers()

    def close(self, record: Pass, places: Sequence[list[int]], is_whole: bool) -> None:
        """Check by all ranks' `places` that no batch is counted twice. Every rank must call."""
        counted = [place for of_rank in places for place in of_rank]
        if len(set(counted)) < len(counted) or not self._folder.done.keys() <= set(counted):
            raise GatherError(
                "The stored sums count some batches twice, as when a host missed a run, and cannot "
                "be taken apart. Use a new folder."
            )
        if is_whole:
            engine.confirmed(
                self._group, "closing a folder", lambda: self._folder.finish(record, len(counted))
            )

    def _read(self) -> None:
        load = self._folder.batch_reader()
        for place in sorted(self._folder.sizes()):
            (batch,) = load([place])
            if batch.buffers:
                places, nodes = json_rows.load(batch.buffers)  # type: ignore[arg-type]
                self._places += places
                self._written = _sum([self._written, tally.from_plain(nodes)])

    def _write(self) -> None:
        if not self._batches:
            return
        nodes, places = self._stretch.nodes(), list(self._batches)
        sums = pack({(): [places, tally.as_plain(nodes)]}, places[-1], keep="disk")
        rows = [*(PackedBatch(place, (), []) for place in places[:-1]), sums]
        self._folder.write_now([(row, Label(self._batches[row.place])) for row in rows])
        self._written, self._containers = _sum([self._written, nodes]), self.containers()
        self._places += places
        self._stretch, self._batches = Tally(), {}
        self._due = time.monotonic() + max(_DELAY_SECONDS, sums.size / _BYTES_PER_SECOND)


def _sum(tallies: list[dict[FieldPath, Node]]) -> dict[FieldPath, Node]:
    return tally.merged(tallies, lambda texts: "".join(f"\n  {x}" for _, x in texts), GatherError)
