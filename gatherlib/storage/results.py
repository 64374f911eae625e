"""`Results`: reads a folder in one plain process."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gatherlib.errors import GatherError
from gatherlib.payload.merge import merge_here
from gatherlib.payload.packing import PackedBatch, in_pieces
from gatherlib.payload.spec import common_layout, stored_template
from gatherlib.payload.tree import Tree, unflatten
from gatherlib.storage import batch_files, metadata, reordering, tables
from gatherlib.storage.status import progress_of


class Results:
    """What a Collector or `map_batches` has stored. Iterate over it for pieces of about 32 MB.

    Args:
        paths: The folder, or copies of each host's if they shared none.
        partial: Accept a run that is not complete.

    Raises:
        GatherError: If the folders are damaged, of different runs, or not complete.
    """

    def __init__(self, *paths: str | os.PathLike[str], partial: bool = False) -> None:
        folders = [Path(path).expanduser() for path in paths]
        manifests = [metadata.read_manifest(folder) for folder in folders]
        if len({manifest.run for manifest in manifests}) != 1:
            raise GatherError("`Results` needs one folder, or several that are of one run.")
        self.key, self._padding = manifests[0].key, manifests[0].padding()
        self._entries: dict[int, batch_files.Entry] = {}
        for folder, manifest in zip(folders, manifests, strict=True):
            files = filter(manifest.owns, batch_files.files_in(folder))
            entries = [entry for file in files for entry in batch_files.entries_of(file)]
            if manifest.format == 1:
                _check_one_run(entries)
            self._entries |= {entry.place: entry for entry in entries}
        labels = {place: entry.label for place, entry in self._entries.items()}
        progress = progress_of(folders, manifests[0], labels)
        if not partial and progress.done != progress.total:
            raise GatherError(
                f"The folder holds {progress}. Finish the run, add the other hosts' folders, or "
                "pass `partial=True`."
            )
        self._rows = progress.rows
        if progress.places is not None:
            self._entries = {place: self._entries[place] for place in progress.places}
        layouts = {entry.layout: None for entry in self._entries.values()}
        self._layout = common_layout(layouts, self._padding)

    def __len__(self) -> int:
        """The number of rows. Raises TypeError if the fields have different numbers."""
        if self._rows is not None:
            return len(self._rows)
        rows: Counter[Any] = Counter()
        for layout, batches in Counter(x.layout for x in self._entries.values()).items():
            rows.update({path: spec.rows * batches for path, spec in layout if spec.buffers})
        if len(set(rows.values())) > 1:
            raise TypeError("These results have no one length: their fields' rows differ.")
        return max(rows.values(), default=0)

    def __iter__(self) -> Iterator[Any]:
        return map(unflatten, self._pieces())

    def read(self) -> Any:
        """Return all of it, as `Collector.gather` or `map_batches` does."""
        batches = batch_files.Reader().load(self._entries[x] for x in sorted(self._entries))
        return unflatten(self._merge(batches, self._rows)) if batches else []

    def to_jsonl(self, path: str | os.PathLike[str], columns: Sequence[str] | None = None) -> None:
        """Write a line for each row: an object with every field, or with those in `columns`."""
        tables.to_jsonl(self._pieces(), Path(path).expanduser(), columns)

    def to_parquet(
        self, path: str | os.PathLike[str], columns: Sequence[str] | None = None
    ) -> None:
        """Write a table with a column for each field, or for those in `columns`."""
        tables.to_parquet(self._pieces, Path(path).expanduser(), columns)

    def _pieces(self) -> Iterator[Tree]:
        sizes = {place: entry.size for place, entry in self._entries.items()}
        chunks = [[self._entries[place] for place in places] for places in in_pieces(sizes)]
        if self._rows is not None:
            return reordering.in_order(chunks, self._rows, self._merge)
        return (self._merge(batches, None) for batches in map(batch_files.Reader().load, chunks))

    def _merge(self, batches: list[PackedBatch], rows: Any) -> Tree:
        return merge_here(batches, self._layout, self._padding, stored_template(self._layout), rows)


def _check_one_run(entries: list[batch_files.Entry]) -> None:
    """Files of format 1 do not name their run. Two results for one batch show a mix of runs."""
    first: dict[int, batch_files.Entry] = {}
    for entry in entries:
        if first.setdefault(entry.place, entry) is not entry:
            one, other = batch_files.Reader().load([first[entry.place], entry])
            if one != other:
                raise GatherError(
                    f"{first[entry.place].file} and {entry.file.name} hold different results for "
                    f"batch {entry.place}. Was one run copied over another? Remove the stale files."
                )
