"""A folder's description of its run, and the lock that keeps a second job out."""

import errno
import json
import logging
import os
import weakref
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from gatherlib.errors import GatherError
from gatherlib.passes.record import Pass
from gatherlib.payload.codecs import json_rows
from gatherlib.payload.padding import Padding
from gatherlib.storage import batch_files

FORMAT = 2
OF_ITEMS = "the items of map_batches"
"""A manifest's `loader`, if the folder is resumed by item and not by batch."""
_MANIFEST, _LENGTH, _ITEMS, _LOCK = "gatherlib.json", "length.json", "items.json", "lock"

_log = logging.getLogger("gatherlib")
_locks_here: weakref.WeakValueDictionary[Path, BinaryIO] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Manifest:
    run: str
    key: str | None
    loader: str
    """What must be the same about the loader, beside the batches that are stored."""
    random: str
    pad_value: Any
    samples: dict[str, list[int | None]] | None = None
    """Checksums of a few samples of a map-style data set."""
    format_1_files: list[str] = field(default_factory=list)
    """The run's files that do not name it, if it began in format 1."""
    pad_side: Any = "right"
    format: int = FORMAT

    def padding(self) -> Padding:
        texts = self.pad_value, json.dumps([self.pad_side])
        return Padding(*(json_rows.load([bytearray(text.encode())])[0] for text in texts))

    def owns(self, file: Path) -> bool:
        """Whether a batch file is of this run. Another's may have been copied or written here."""
        if run := batch_files.run_of(file):
            return run == self.run
        return self.format == 1 or file.name in self.format_1_files


@dataclass(frozen=True)
class Input:
    """What the latest call of `map_batches` has found its input to be."""

    run: str
    items: int
    first_place: int
    """That call's batches have places from here on."""
    outdated: list[int]
    """The items that have changed, whose results at earlier places do not count."""
    checked: list[int]
    """The earlier places whose items it has compared, as the start and the stop of each run."""


@dataclass
class Metadata:
    """The folder's files beside the batches. They change only once there is a result to store."""

    folder: Path
    litter: list[Path]
    manifest: Manifest | None = None
    record: Pass | None = None
    _has_manifest = _has_length = False

    def update(self, batches: int | None = None) -> None:
        """Write what has become known, such as that the pass has so many `batches`."""
        assert self.manifest
        while self.litter:
            self.litter.pop().unlink(missing_ok=True)
        if not self._has_manifest:
            _write_json(self.folder, _MANIFEST, asdict(self.manifest))
            self._has_manifest = True
        batches = self.record.batches if self.record and batches is None else batches
        if batches is not None and not self._has_length:
            _write_json(self.folder, _LENGTH, {"run": self.manifest.run, "batches": batches})
            self._has_length = True


def has_manifest(folder: Path) -> bool:
    return (folder / _MANIFEST).exists()


def read_manifest(folder: Path) -> Manifest:
    """Raises GatherError if there is none that this version can read."""
    if not has_manifest(folder) and not batch_files.files_in(folder):
        cause = "Its job has only just started." if is_locked(folder) else "Check the path."
        raise GatherError(f"{folder} holds no results. {cause}")
    try:
        fields = json.loads((folder / _MANIFEST).read_bytes())
        if fields["format"] not in (1, FORMAT):
            raise GatherError(
                f"{folder} has format {fields['format']}, and this gatherlib reads 1 to {FORMAT}. "
                "Upgrade gatherlib."
            )
        return Manifest(**fields)
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise GatherError(
            f"{folder} has no readable {_MANIFEST} ({error}), so it is not known what it holds. "
            "Restore that file, or use another folder."
        ) from error


def read_length(folder: Path, run: str) -> int | None:
    """Return the batches in the whole pass, if the run got to know that."""
    fields = _read_json(folder / _LENGTH, run)
    return int(fields["batches"]) if fields else None


def read_input(folder: Path, run: str) -> Input | None:
    fields = _read_json(folder / _ITEMS, run)
    return Input(**fields) if fields else None


def write_input(folder: Path, found: Input) -> None:
    _write_json(folder, _ITEMS, vars(found))


def _read_json(file: Path, run: str) -> dict[str, Any] | None:
    try:
        fields: dict[str, Any] = json.loads(file.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise GatherError(f"{file} is damaged. A resumed run writes it again.") from error
    return fields if fields["run"] == run else None


# Each rank locks one byte of the lock file. These are POSIX locks: they end with the process,
# however it dies, and a loader's forked workers do not inherit them.


def is_locked(folder: Path) -> bool:
    """Return whether a job is writing there."""
    own = _locks_here.get(folder.resolve())
    if own and not own.closed:  # Closing the file again would end this process's own lock.
        return True
    try:
        with (folder / _LOCK).open("rb") as file:
            _try_lock(file, folder, "F_TEST", 0)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except GatherError:
        return True
    return False


def lock(folder: Path, rank: int) -> BinaryIO:
    """Return a file that holds this rank's lock until it is closed."""
    folder.mkdir(parents=True, exist_ok=True)
    file = os.fdopen(os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
    file.seek(rank)
    try:
        if not _try_lock(file, folder, "F_TLOCK", 1) and rank == 0:
            _log.warning("%s has no file locks, so a second job would not be kept out.", folder)
    except BaseException:
        file.close()
        raise
    _locks_here[folder] = file
    return file


def _try_lock(file: BinaryIO, folder: Path, command: str, length: int) -> bool:
    """Returns False where there are no locks, as on Windows and on many Lustre mounts."""
    if not hasattr(os, "lockf"):
        return False
    try:
        os.lockf(file.fileno(), getattr(os, command), length)
    except (BlockingIOError, PermissionError) as error:
        raise in_use(folder) from error
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


def in_use(folder: Path) -> GatherError:
    return GatherError(f"Another job is writing to {folder}. Wait for it, or use another folder.")


def _write_json(folder: Path, name: str, fields: dict[str, Any]) -> None:
    def fill(file: BinaryIO) -> str:
        file.write(json.dumps(fields, indent=1).encode())
        return name

    batch_files.write_atomically(folder, fill)
