"""Where a `Collector` with a folder keeps its batches."""

import os
import uuid
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.exchange import engine
from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.resume import Resume
from gatherlib.loading.sources import fingerprint, random_state, samplers
from gatherlib.passes.record import Pass
from gatherlib.passes.step import Step
from gatherlib.payload.codecs import json_rows
from gatherlib.payload.packing import PackedBatch
from gatherlib.payload.spec import Layout
from gatherlib.payload.tree import map_fields
from gatherlib.storage import batch_files, metadata, scan
from gatherlib.storage.writer import Writer, cannot_write

# A process cannot lock a file against itself.
_open_here: weakref.WeakValueDictionary[Path, "FolderStore"] = weakref.WeakValueDictionary()


class FolderStore:
    """Every rank creates one."""

    def __init__(
        self, loader: PreparedLoader[Any], folder: Any, key: str | None, pad_value: Any
    ) -> None:
        group, path = loader.group, Path(folder).expanduser().resolve()
        self._loader, self._key, self._token = loader, key, object()
        call = engine.Call("opening a Collector's folder")
        run = engine.share_result(group, call, lambda: self._check_arguments(path, pad_value))[0]
        self._stored_run, files = scan.find_run(group, path, key, _describe(loader))
        self._run = self._stored_run.run if self._stored_run else run
        self._samples = self._stored_run.samples if self._stored_run else None
        if loader.options.check_data and samplers.is_indexed(loader.original):
            self._samples = scan.check_samples(
                group, path, self._stored_run, loader.original, loader.sharded
            )
        # Every host's manifest lists them all, so that copies of their folders can be merged.
        old = [file.name for file in files if not batch_files.run_of(file)]
        self._format_1_files = sorted(
            {x for names in engine.share(group, call.where, old) for x in names}
        )
        self._metadata = metadata.Metadata(path, list(path.glob(f"{batch_files.UNFINISHED}*")))
        self._writer = Writer(path, self._run, self._metadata.update)
        locks: list[BinaryIO] = []
        self._close = weakref.finalize(self, _close, self._writer, locks, os.getpid())
        try:
            engine.share_result(group, call, lambda: locks.append(metadata.lock(path, group.rank)))
            self._stored = scan.read_stored(group, files)
        except BaseException:
            self._close()
            raise
        self._metadata.litter += self._stored.damaged
        _open_here[path] = self
        # With sharded data each rank has its own random numbers, which are not stored.
        is_resumed = self._stored_run is not None and not loader.sharded
        states = random_state.from_text(self._stored_run.random) if self._stored_run else []
        self.done = self._stored.done
        """The fingerprint of each batch that any rank has stored, by its place."""
        self._resume = Resume(states * is_resumed, stored=self.done, asked_by=(self._token,))

    def ask_for_the_next_pass(self) -> None:
        """Make it skip the stored batches, as far as the loader's other folders have them too."""
        others = self._loader.next_resume
        self._loader.next_resume = self._resume.together_with(others) if others else self._resume

    def has(self, step: Step) -> bool:
        """Whether the step's batch is stored. Raises GatherError if the folder is not for it."""
        self._attach(step.origin)
        if self.done.get(step.place, step.fingerprint) != step.fingerprint:
            raise GatherError(
                f"{self._metadata.folder} holds results of other batches: batch {step.place} has "
                "other samples. Use the same loader, or another folder."
            )
        return step.place in self.done

    def write_now(self, batches: list[tuple[PackedBatch, int]]) -> None:
        """Store batches in one file, each with its fingerprint."""
        try:
            self._metadata.update()
            batch_files.write(self._metadata.folder, self._run, batches)
        except OSError as error:
            raise cannot_write(self._metadata.folder, error) from error

    def _attach(self, record: Pass) -> None:
        if self._token not in getattr(record.resume, "asked_by", ()):
            raise GatherError(
                "A Collector or Sums with a folder serves the next loop. Create it just before."
            )
        if self._metadata.record is None:
            stored = self._stored_run
            random = stored.random if stored else random_state.to_text(record.random_at_start)
            fields = self._run, self._key, _describe(self._loader), random, self._pad_text
            manifest = metadata.Manifest(*fields, self._samples, self._format_1_files)
            self._metadata.manifest, self._metadata.record = manifest, record

    def layouts(self) -> Iterable[Layout]:
        return {entry.layout: None for entry in self._stored.entries}

    def put(self, batch: PackedBatch, mark: int) -> None:
        if not self._close.alive:
            raise GatherError("This Collector's folder is closed. Make a new Collector to go on.")
        self._writer.put(batch, mark)

    def sizes(self) -> dict[int, int]:
        """Finish writing, and give the size of each batch that this rank answers for."""
        self._writer.flush()
        return {entry.place: entry.size for entry in self._entries()}

    def batch_reader(self) -> Callable[[Iterable[int]], list[PackedBatch]]:
        entries, reader = {entry.place: entry for entry in self._entries()}, batch_files.Reader()
        return lambda places: reader.load(entries[place] for place in places if place in entries)

    def finish(self, record: Pass, batches: int) -> None:
        """Note that the pass is whole, with so many batches, and let go of the folder."""
        if self._close.alive:
            self._attach(record)
            self._metadata.update(batches)
            self._close()

    def _entries(self) -> list[batch_files.Entry]:
        return self._stored.entries + self._writer.entries

    def _check_arguments(self, path: Path, pad_value: Any) -> str:
        loader, key = self._loader, self._key
        if key is not None and not (isinstance(key, str) and key):
            raise ArgumentError(f"`resume` must be a name for what is evaluated, not {key!r}.")
        if path.exists() and not path.is_dir():
            raise ArgumentError(f"`folder` must be a folder, and {path} is a file.")
        if loader.options.split_last and loader.group.size > 1:
            raise ArgumentError(
                "With split_last=True the batches depend on the number of ranks, so they cannot be "
                "resumed. Leave it out: a Collector and Sums are exact without it."
            )
        if loader.group.peers:
            raise ArgumentError(
                "Model-parallel peers would each store the same results. Use a Collector without "
                "`folder=` on this mesh."
            )
        if (other := _open_here.get(path)) and other._close.alive:
            loop = other._loader.log.latest_loop
            if other._token in getattr(other._loader.next_resume, "asked_by", ()) or not (
                loop and loop.has_ended
            ):
                raise metadata.in_use(path)
            other._close()
        numbers = map_fields(lambda x: x.item() if hasattr(x, "item") else x, pad_value)
        self._pad_text = bytes(json_rows.dump([numbers])[0]).decode()
        return uuid.uuid4().hex


def _describe(loader: PreparedLoader[Any]) -> str:
    if loader.sharded:
        return f"data sharded over {loader.group.size} ranks"
    if samplers.is_indexed(loader.original):
        return fingerprint.describe(loader.dataset)
    return "a stream"


def _close(writer: Writer, locks: list[BinaryIO], owner: int) -> None:
    if os.getpid() != owner:  # A forked worker has a copy of this object, and no thread.
        return
    try:
        writer.flush()
    finally:
        for file in locks:
            file.close()
