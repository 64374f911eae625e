"""A folder that a job has opened, to go on with what it holds and to add batches."""

import json
import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.exchange import engine
from gatherlib.groups import Group
from gatherlib.passes.labels import Label
from gatherlib.passes.record import Pass
from gatherlib.passes.step import Step
from gatherlib.payload.codecs import json_rows
from gatherlib.payload.packing import PackedBatch
from gatherlib.payload.padding import Padding
from gatherlib.payload.spec import Layout
from gatherlib.payload.tree import map_fields
from gatherlib.storage import batch_files, metadata, scan
from gatherlib.storage.writer import Writer, cannot_write

_open_here: weakref.WeakValueDictionary[Path, "OpenFolder"] = weakref.WeakValueDictionary()


class OpenFolder:
    """Every rank creates one. `data` describes what is evaluated, and must match the folder's."""

    def __init__(
        self, group: Group, folder: Any, key: str | None, padding: Padding, data: str
    ) -> None:
        self.path = path = Path(folder).expanduser().resolve()
        self._group, self._key, self._padding, self._data = group, key, padding, data
        call = engine.Call("opening a folder")
        run = engine.share_result(group, call, self._check_arguments)[0]
        self._stored_run, files = scan.find_run(group, path, key, data)
        self._run = self._stored_run.run if self._stored_run else run
        # Every host's manifest lists them all, so that copies of their folders can be merged.
        old = [file.name for file in files if not batch_files.run_of(file)]
        self._format_1_files = sorted(set().union(*engine.share(group, call.where, old)))
        self._metadata = metadata.Metadata(path, list(path.glob(f"{batch_files.UNFINISHED}*")))
        self._writer = Writer(path, self._run, self._metadata.update)
        locks: list[BinaryIO] = []
        self.close = weakref.finalize(self, _close, self._writer, locks, os.getpid())
        with self.closing_on_failure():
            engine.confirmed(
                group, call.where, lambda: locks.append(metadata.lock(path, group.rank))
            )
            self._stored = scan.read_stored(group, files)
        self._metadata.litter += self._stored.damaged
        _open_here[path] = self

    @contextmanager
    def closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def has(self, step: Step) -> bool:
        """Whether the step's batch is stored. Raises GatherError if the folder is not for it."""
        return False

    def put(self, batch: PackedBatch, label: Label) -> None:
        if not self.close.alive:
            raise GatherError("This Collector's folder is closed. Make a new Collector to go on.")
        self._writer.put(batch, label)

    def write_now(self, batches: list[tuple[PackedBatch, Label]]) -> None:
        """Store batches in one file."""
        with self._writing():
            batch_files.write(self.path, self._run, batches)

    def layouts(self) -> Iterable[Layout]:
        return {entry.layout: None for entry in self._stored.entries}

    def flush(self) -> None:
        self._writer.flush()

    def sizes(self) -> dict[int, int]:
        """Return the size of each written batch that this rank answers for."""
        return {entry.place: entry.size for entry in self._entries()}

    def labels(self) -> Iterable[tuple[int, Label, Layout]]:
        return [(entry.place, entry.label, entry.layout) for entry in self._entries()]

    def batch_reader(self) -> Callable[[Iterable[int]], list[PackedBatch]]:
        entries, reader = {entry.place: entry for entry in self._entries()}, batch_files.Reader()
        return lambda places: reader.load(entries[place] for place in places if place in entries)

    def finish(self, record: Pass, batches: int) -> None:
        """Note that the pass is whole, with so many batches, and let go of the folder."""
        self.close()

    def _is_abandoned(self) -> bool:
        """Whether this process may open the folder anew."""
        return False

    def _describe_run(self, random: str, samples: Any = None) -> None:
        numbers = map_fields(lambda x: x.item() if hasattr(x, "item") else x, self._padding.value)
        pad_value = bytes(json_rows.dump([numbers])[0]).decode()
        self._metadata.manifest = metadata.Manifest(
            self._run,
            self._key,
            self._data,
            self._stored_run.random if self._stored_run else random,
            pad_value,
            samples,
            self._format_1_files,
            json.loads(bytes(json_rows.dump([self._padding.side])[0]))[0],
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._metadata.update()
            yield
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def _entries(self) -> list[batch_files.Entry]:
        return self._stored.entries + self._writer.entries

    def _check_arguments(self) -> str:
        """Returns an id for the run, in case it is a new one."""
        path, key = self.path, self._key
        if key is not None and not (isinstance(key, str) and key):
            raise ArgumentError(f"`resume` must be a name for what is evaluated, not {key!r}.")
        if path.exists() and not path.is_dir():
            raise ArgumentError(f"`folder` must be a folder, and {path} is a file.")
        if self._group.peers:
            raise ArgumentError(
                "Model-parallel peers would each store the same results. Leave out `folder=` on "
                "this mesh."
            )
        if (other := _open_here.get(path)) and other._is_abandoned():
            other.close()
        return uuid.uuid4().hex


def _close(writer: Writer, locks: list[BinaryIO], owner: int) -> None:
    if os.getpid() != owner:  # A forked worker has a copy of this object, and no thread.
        return
    try:
        writer.flush()
    finally:
        for file in locks:
            file.close()
