"""`Results`: reads a Collector's folder in one plain process."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gatherlib.errors import GatherError
from gatherlib.payload.codecs import json_rows
from gatherlib.payload.containers import Container
from gatherlib.payload.merge import merge_here
from gatherlib.payload.packing import in_pieces
from gatherlib.payload.spec import common_layout, stored_template
from gatherlib.payload.tree import Tree
from gatherlib.storage import batch_files, metadata, parquet


class Results:
    """A stored pass. Iterate over it for pieces of about 32 MB, in the order of one process.

    Args:
        paths: The Collector's folder, or copies of each host's if they shared none.
        partial: Accept a pass that is not complete.

    Raises:
        GatherError: If the folders are damaged, of different runs, or not complete.
    """

    def __init__(self, *paths: str | os.PathLike[str], partial: bool = False) -> None:
        places = [Path(path).expanduser() for path in paths]
        manifests = [metadata.read_manifest(place) for place in places]
        if len({manifest.run for manifest in manifests}) != 1:
            raise GatherError("`Results` needs one folder, or several that are of one run.")
        self.key = manifests[0].key
        (self._pad_value,) = json_rows.load([bytearray(manifests[0].pad_value.encode())])
        self._entries: dict[int, batch_files.Entry] = {}
        for place, manifest in zip(places, manifests, strict=True):
            files = filter(manifest.owns, batch_files.files_in(place))
            entries = [entry for file in files for entry in batch_files.entries_of(file)]
            if manifest.format == 1:
                _check_one_run(entries)
            self._entries |= {entry.place: entry for entry in entries}
        lengths = {metadata.read_length(place, manifests[0].run) for place in places} - {None}
        if not partial and lengths != {len(self._entries)}:
            whole = f" of {lengths.pop()}" if lengths else ", of a pass that has not finished"
            raise GatherError(
                f"The folder holds {len(self._entries)} batches{whole}. Finish the run, add the "
                "other hosts' folders, or pass `partial=True`."
            )
        layouts = {entry.layout: None for entry in self._entries.values()}
        self._layout = common_layout(layouts, self._pad_value)

    def __iter__(self) -> Iterator[Any]:
        return self._pieces(stored_template(self._layout))

    def read(self) -> Any:
        """The whole pass, as `Collector.gather` gives it."""
        template = stored_template(self._layout)
        return (
            self._load(sorted(self._entries), batch_files.Reader(), template)
            if self._entries
            else []
        )

    def to_parquet(
        self, path: str | os.PathLike[str], columns: Sequence[str] | None = None
    ) -> None:
        """Write a table with a column for each field, or for those in `columns`."""
        flat = {
            p: Container(x.name, parquet.Fields.of)
            for p, x in stored_template(self._layout).items()
        }
        parquet.export(lambda: self._pieces(flat), Path(path).expanduser(), columns)

    def _pieces(self, template: Tree) -> Iterator[Any]:
        reader = batch_files.Reader()
        for places in in_pieces({place: entry.size for place, entry in self._entries.items()}):
            yield self._load(places, reader, template)

    def _load(self, places: list[int], reader: batch_files.Reader, template: Tree) -> Any:
        batches = reader.load(self._entries[place] for place in places)
        return merge_here(batches, self._layout, self._pad_value, template)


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
