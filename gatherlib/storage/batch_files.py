"""An Arrow file with a row for each batch, named by its first place, its run and its CRC-32."""

import io
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

import pyarrow as pa

from gatherlib.errors import GatherError
from gatherlib.passes.labels import Label
from gatherlib.payload.packing import PackedBatch
from gatherlib.payload.spec import FieldSpec, Layout

_NAME = re.compile(r"\d{12,}-(?:(?P<run>[0-9a-f]{32})-)?[0-9a-f]{8}-[0-9a-f]{8}\.arrow")
_SCHEMA = pa.schema(
    {
        "place": pa.int64(),
        "fingerprint": pa.int64(),
        "indices": pa.large_binary(),
        "checksums": pa.large_binary(),
        "layout": pa.large_string(),
        "buffers": pa.large_list(pa.large_binary()),
    }
)
# "list" and "special" are pickled, and so are never read from a file.
_ENCODINGS = ("container", "none", "tensor", "array", "plain")
_MAPPED_BYTES = 1 << 20
UNFINISHED = ".unfinished-"


class Damaged(GatherError):
    """A file is not what was written."""


class Entry(NamedTuple):
    """Where one batch is stored."""

    place: int
    label: Label
    size: int
    layout: Layout
    file: Path
    row: int


def files_in(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return [folder / name for name in names if _NAME.fullmatch(name)]


def run_of(file: Path) -> str | None:
    """Return the run that wrote a file. Those of format 1 do not say."""
    match = _NAME.fullmatch(file.name)
    return match["run"] if match else None


def write(folder: Path, run: str, batches: Sequence[tuple[PackedBatch, Label]]) -> list[Entry]:
    """Store batches in one file."""
    columns = zip(
        *((p.place, *label, _layout_text(p.layout), p.buffers) for p, label in batches), strict=True
    )
    table = pa.record_batch(list(map(list, columns)), schema=_SCHEMA)

    def fill(file: BinaryIO) -> str:
        sink = _Checksummed(file)
        with pa.ipc.new_file(sink, _SCHEMA) as writer:
            writer.write_batch(table)
        # The random part keeps it apart from a damaged copy, which another rank will delete.
        return f"{batches[0][0].place:012d}-{run}-{uuid.uuid4().hex[:8]}-{sink.checksum:08x}.arrow"

    file = write_atomically(folder, fill)
    return [
        Entry(part.place, label, part.size, part.layout, file, row)
        for row, (part, label) in enumerate(batches)
    ]


def write_atomically(folder: Path, fill: Callable[[BinaryIO], str]) -> Path:
    """`fill` writes a file and returns its name. Under that name, it is either whole or absent."""
    temporary = folder / f"{UNFINISHED}{uuid.uuid4().hex}"
    try:
        with temporary.open("wb") as file:
            name = fill(file)
            file.flush()
            os.fsync(file.fileno())
        return temporary.replace(folder / name)
    finally:
        temporary.unlink(missing_ok=True)


def entries_of(file: Path) -> list[Entry]:
    """The batches in a file, once its checksum has been found right."""
    table = _open(file)
    layouts = map(_parse_layout, table["layout"].to_pylist())
    return [
        Entry(place, label, sum(map(len, _buffers(table, row))), layout, file, row)
        for row, ((place, label), layout) in enumerate(zip(_labels(table), layouts, strict=True))
    ]


def labels_in(file: Path) -> list[tuple[int, Label]]:
    """Return each batch's place and label. It reads no results, and so checks no checksum."""
    with pa.memory_map(str(file)) as source:
        return _labels(pa.ipc.open_file(source).get_batch(0))


def _labels(table: Any) -> list[tuple[int, Label]]:
    columns = [table[name].to_pylist() for name in Label._fields if name in table.schema.names]
    return list(zip(table["place"].to_pylist(), map(Label, *columns), strict=True))


class Reader:
    """Loads batches in order. A file is checked once, and let go after its last batch."""

    def __init__(self) -> None:
        self._tables: dict[Path, Any] = {}

    def load(self, entries: Iterable[Entry]) -> list[PackedBatch]:
        parts = []
        for entry in entries:
            if entry.file not in self._tables:
                self._tables[entry.file] = _open(entry.file)
            table = self._tables[entry.file]
            parts.append(PackedBatch(entry.place, entry.layout, _buffers(table, entry.row)))
            if entry.row + 1 == len(table):
                del self._tables[entry.file]
        return parts


def _open(file: Path) -> Any:
    try:
        # A long run has more small files than a process may map.
        is_large = file.stat().st_size > _MAPPED_BYTES
        contents = pa.memory_map(str(file)).read_buffer() if is_large else file.read_bytes()
    except OSError as error:
        raise GatherError(f"{file} cannot be read: {error}") from error
    if not file.name.endswith(f"-{crc32(contents):08x}.arrow") or not len(contents):
        raise Damaged(
            f"{file} is damaged. Run the evaluation again with `resume=` to recompute it."
        )
    table = pa.ipc.open_file(contents).get_batch(0)
    table.validate(full=True)
    return table


def _buffers(table: Any, row: int) -> list[Any]:
    return [memoryview(value.as_buffer()).cast("B") for value in table["buffers"][row].values]


@lru_cache(maxsize=256)
def _layout_text(layout: Layout) -> str:
    return json.dumps([[path, *spec[:4]] for path, spec in layout])


@lru_cache(maxsize=256)
def _parse_layout(text: str) -> Layout:
    layout = tuple(
        (tuple(path), FieldSpec(kind, dtype, tuple(shape), buffers))
        for path, kind, dtype, shape, buffers in json.loads(text)
    )
    if unknown := [spec.encoding for _, spec in layout if spec.encoding not in _ENCODINGS]:
        raise GatherError(f"A stored field is of the kind {unknown[0]!r}, which is not read.")
    return layout


class _Checksummed(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum = file, 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.checksum = crc32(data, self.checksum)
        return self._file.write(data)
