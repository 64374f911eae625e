"""Where a `Collector` with a folder keeps its batches."""

import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from gatherlib import engine
from gatherlib.errors import GatherError
from gatherlib.loading import fingerprint, randomness
from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.options import Replay
from gatherlib.loading.steps import Pass
from gatherlib.payload import plain
from gatherlib.payload.forms import Layout
from gatherlib.payload.packing import Part
from gatherlib.storage import folder as folders
from gatherlib.storage import pieces, survey
from gatherlib.storage.folder import Manifest
from gatherlib.storage.writer import Writer

# A process cannot lock a file against itself.
_open_here: weakref.WeakValueDictionary[Path, "Shelf"] = weakref.WeakValueDictionary()


@dataclass
class _Upkeep:
    """The folder's files beside the pieces. They change only once there is a result to store."""

    folder: Path
    litter: list[Path]
    manifest: Manifest | None = None
    record: Pass | None = None
    written: set[object] = field(default_factory=set)

    def __call__(self) -> None:
        assert self.manifest and self.record
        while self.litter:
            self.litter.pop().unlink(missing_ok=True)
        if "manifest" not in self.written:
            folders.write_manifest(self.folder, self.manifest)
            self.written.add("manifest")
        if self.record.batches is not None and "length" not in self.written:
            folders.write_length(self.folder, self.manifest.run, self.record.batches)
            self.written.add("length")


class Shelf:
    """Every rank creates one. It makes the loader's next pass skip what is stored."""

    def __init__(
        self, loader: PreparedLoader[Any], folder: Any, key: str | None, pad_value: Any
    ) -> None:
        group, path = loader.group, Path(folder).expanduser().resolve()
        self._loader, self._key = loader, key
        call = engine.Call("opening a Collector's folder")
        run = engine.share_result(group, call, lambda: self._check_arguments(path, pad_value))[0]
        self._stored_run, files = survey.find_run(group, path, key, _describe(loader))
        self._run = self._stored_run.run if self._stored_run else run
        self._upkeep = _Upkeep(path, list(path.glob(f"{pieces.UNFINISHED}*")))
        self._writer = Writer(path, self._upkeep)
        locks: list[BinaryIO] = []
        self._close = weakref.finalize(self, _close, self._writer, locks, os.getpid())
        try:
            engine.share_result(group, call, lambda: locks.append(folders.lock(path, group.rank)))
            self._stored = survey.read_stored(group, files)
        except BaseException:
            self._close()
            raise
        self._upkeep.litter += self._stored.damaged
        _open_here[path] = self
        # With sharded data each rank has its own random numbers, which are not stored.
        is_replayed = self._stored_run is not None and not loader.sharded
        states = randomness.from_text(self._stored_run.random) if self._stored_run else []
        on_start = weakref.WeakMethod(self._start)
        loader.next_replay = Replay(states * is_replayed, done=self._stored.done, on_start=on_start)

    @property
    def record(self) -> Pass | None:
        """The pass that this is for, once it has started."""
        return self._upkeep.record

    def layouts(self) -> Iterable[Layout]:
        return {entry.layout: None for entry in self._stored.entries}

    def put(self, part: Part, mark: int) -> None:
        if not self._close.alive:
            raise GatherError("This Collector's folder is closed. Make a new Collector to go on.")
        self._writer.put(part, mark)

    def sizes(self) -> dict[int, int]:
        """Finish writing, and give the size of each batch that this rank answers for."""
        self._writer.flush()
        return {entry.place: entry.size for entry in self._entries()}

    def loader_of_parts(self) -> Callable[[Iterable[int]], list[Part]]:
        entries, reader = {entry.place: entry for entry in self._entries()}, pieces.Reader()
        return lambda places: reader.load(entries[place] for place in places if place in entries)

    def finish(self, batches: int) -> None:
        """Note that the pass is whole, with so many batches, and let go of the folder."""
        if self._close.alive and self.record:
            self.record.batches = batches
            self._upkeep()
            self._close()

    def _entries(self) -> list[pieces.Entry]:
        return self._stored.entries + self._writer.entries

    def _start(self, record: Pass) -> None:
        stored = self._stored_run
        random = stored.random if stored else randomness.to_text(record.random_at_start)
        fresh = Manifest(self._run, self._key, _describe(self._loader), random, self._pad_text)
        self._upkeep.manifest, self._upkeep.record = fresh, record

    def _check_arguments(self, path: Path, pad_value: Any) -> str:
        loader, key = self._loader, self._key
        if key is not None and not (isinstance(key, str) and key):
            raise GatherError(f"`resume` must be a name for what is evaluated, not {key!r}.")
        if path.exists() and not path.is_dir():
            raise GatherError(f"`folder` must be a folder, and {path} is a file.")
        if loader.group.peers:
            raise GatherError(
                "Model-parallel peers would each store the same results. Use a Collector without "
                "`folder=` on this mesh."
            )
        if (other := _open_here.get(path)) and other._close.alive:
            loop = other._loader.latest_loop
            if not (other.record and loop and loop.ended):
                raise folders.in_use(path)
            other._close()
        waiting = loader.next_replay
        if waiting and waiting.on_start and waiting.on_start():
            raise GatherError(
                "This loader has a Collector with a folder already. One is the limit."
            )
        self._pad_text = bytes(plain.dump([_as_python(pad_value)])[0]).decode()
        return uuid.uuid4().hex


def _describe(loader: PreparedLoader[Any]) -> str:
    if loader.sharded:
        return f"data sharded over {loader.group.size} ranks"
    if loader.dealer.is_indexed:
        return fingerprint.describe(loader.dataset)
    return "a stream"


def _as_python(pad_value: Any) -> Any:
    if isinstance(pad_value, Mapping):
        return {key: _as_python(value) for key, value in pad_value.items()}
    return pad_value.item() if hasattr(pad_value, "item") else pad_value


def _close(writer: Writer, locks: list[BinaryIO], owner: int) -> None:
    if os.getpid() != owner:  # A forked worker has a copy of this object, and no thread.
        return
    try:
        writer.flush()
    finally:
        for file in locks:
            file.close()
