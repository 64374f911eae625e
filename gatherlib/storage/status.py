"""How far the run in a folder has come."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from gatherlib.passes import labels
from gatherlib.passes.labels import Label
from gatherlib.storage import batch_files, item_store, metadata
from gatherlib.storage.metadata import Manifest


class Progress(NamedTuple):
    done: int
    total: int | None
    unit: str
    rows: Any = None
    """For `map_batches`, the stored row of each item that is done."""
    places: list[int] | None = None
    """The batches through which `rows` count."""

    def __str__(self) -> str:
        if self.total is None:
            return f"{self.done:,} {self.unit}, of a pass that has not finished"
        return f"{self.done:,} {self.unit} of {self.total:,}"


@dataclass(frozen=True)
class Status:
    folder: str
    key: str | None
    done: int
    total: int | None
    unit: str
    is_being_written: bool


def progress_of(
    folders: Sequence[Path], manifest: Manifest, stored: Mapping[int, Label]
) -> Progress:
    """Return it for the batches that are `stored` in all of `folders` together."""
    if manifest.loader != metadata.OF_ITEMS:
        lengths = (metadata.read_length(folder, manifest.run) for folder in folders)
        return Progress(len(stored), next((x for x in lengths if x is not None), None), "batches")
    inputs = list(filter(None, (metadata.read_input(folder, manifest.run) for folder in folders)))
    if not inputs:  # Without it, no result is known to be of the input as it is now.
        return Progress(0, None, "items", labels.joined([]), [])
    latest = max(inputs, key=lambda found: found.first_place)
    places, rows = item_store.current_results(stored, latest)
    return Progress(len(rows), latest.items, "items", rows, places)


def statuses(folder: Path) -> list[Status]:
    """Return that of `folder`, and of each Sums in it. Raises GatherError if it holds nothing."""
    parts = [folder, *sorted(folder.glob("sums*"))]
    found = [part for part in parts if metadata.has_manifest(part) or metadata.is_locked(part)]
    return [_status(part) for part in found or [folder]]


def _status(folder: Path) -> Status:
    is_locked = metadata.is_locked(folder)
    if is_locked and not metadata.has_manifest(folder):
        return Status(str(folder), None, 0, None, "batches", True)
    manifest, stored = metadata.read_manifest(folder), dict[int, Label]()
    for file in filter(manifest.owns, batch_files.files_in(folder)):
        # A damaged file holds nothing that is done, and a job may just have removed it.
        with suppress(FileNotFoundError, pa.ArrowInvalid):
            stored.update(batch_files.labels_in(file))
    done, total, unit, *_ = progress_of([folder], manifest, stored)
    return Status(str(folder), manifest.key, done, total, unit, is_locked)
