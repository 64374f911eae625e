"""Writes batch files in the background, and holds the loop back only if the disk cannot keep up."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from gatherlib.errors import GatherError
from gatherlib.passes.labels import Label
from gatherlib.payload.packing import PackedBatch
from gatherlib.storage import batch_files
from gatherlib.storage.batch_files import Entry

_FILE_BYTES = 16 << 20
_WAITING_BYTES = 64 << 20
_BYTES_PER_BATCH = 1024  # What a batch costs in memory beside its data
_DELAY_SECONDS = 1.0


class Writer:
    """`before_writing` runs in the background before each file."""

    def __init__(self, folder: Path, run: str, before_writing: Callable[[], None]) -> None:
        self.entries: list[Entry] = []
        self._folder, self._run_id, self._before_writing = folder, run, before_writing
        self._changed = threading.Condition()
        self._waiting: list[tuple[PackedBatch, Label]] = []
        self._bytes = 0
        self._due = 0.0
        self._is_flushing = False
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def put(self, part: PackedBatch, label: Label) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._bytes < _WAITING_BYTES or self._error)
            self._raise_error()
            if not self._waiting:
                self._due = time.monotonic() + _DELAY_SECONDS
            self._waiting.append((part, label))
            self._bytes += part.size + _BYTES_PER_BATCH
            self._start()
            if self._bytes >= _FILE_BYTES:
                self._changed.notify_all()

    def flush(self) -> None:
        """Write all that waits. After a failure, this tries again."""
        with self._changed:
            self._is_flushing, self._error = True, None
            if self._waiting:
                self._start()
            self._changed.notify_all()
            thread = self._thread
        if thread and thread is not threading.current_thread():
            thread.join()
        self._is_flushing = False
        self._raise_error()

    def _start(self) -> None:
        # The thread lives only while something waits. It is no daemon, so an exit waits for it.
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="gatherlib writer")
            self._thread.start()

    def _run(self) -> None:
        while batches := self._next_file():
            failure = None
            try:
                self._before_writing()
                self.entries += batch_files.write(self._folder, self._run_id, batches)
            except Exception as error:  # Raised in the user's thread, by `put` or `flush`
                failure = error
            with self._changed:
                self._error = failure
                if not failure:
                    del self._waiting[: len(batches)]
                    self._bytes -= sum(part.size + _BYTES_PER_BATCH for part, _ in batches)
                self._changed.notify_all()

    def _next_file(self) -> list[tuple[PackedBatch, Label]]:
        with self._changed:
            if self._error or not self._waiting:
                self._thread = None
                return []
            self._changed.wait_for(
                lambda: self._is_flushing or self._bytes >= _FILE_BYTES,
                self._due - time.monotonic(),
            )
            count = size = 0
            while count < len(self._waiting) and size < _FILE_BYTES:
                count, size = count + 1, size + self._waiting[count][0].size + _BYTES_PER_BATCH
            if count == len(self._waiting):
                self._due = time.monotonic() + _DELAY_SECONDS
            return self._waiting[:count]

    def _raise_error(self) -> None:
        if self._error:
            raise cannot_write(self._folder, self._error) from self._error


def cannot_write(folder: Path, cause: Exception) -> GatherError:
    return GatherError(
        f"Results cannot be written to {folder}: {cause}. What was written is kept. Make room, and "
        "run again with the same `resume=` to go on from there."
    )
