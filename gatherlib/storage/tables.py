"""Exports pieces as a table, in JSON Lines or Parquet."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.payload.containers import Container
from gatherlib.payload.tree import Tree, map_fields
from gatherlib.storage.batch_files import write_atomically

Table: TypeAlias = dict[str, Any]

_ABSENT = object()  # Where one of a list of dicts lacks a key that another has
_LINE_BREAKS = ("\x85", "\u2028", "\u2029")  # JSON allows them, but `splitlines` splits at them.


def to_jsonl(pieces: Iterable[Tree], path: Path, chosen: Sequence[str] | None) -> None:
    encode = json.JSONEncoder(ensure_ascii=False, default=_as_json).encode

    def fill(file: BinaryIO) -> None:
        for columns, count in _tables(pieces, chosen):
            values = [_as_list(field, count) for field in columns.values()]
            text = "".join(
                encode({k: v for k, v in zip(columns, row, strict=True) if v is not _ABSENT}) + "\n"
                for row in (zip(*values, strict=True) if values else [()] * count)
            )
            for character in _LINE_BREAKS:
                text = text.replace(character, f"\\u{ord(character):04x}")
            file.write(text.encode(errors="backslashreplace"))  # JSON's own escape for a surrogate

    _write(path, fill, "JSON")


def to_parquet(
    pieces: Callable[[], Iterable[Tree]], path: Path, chosen: Sequence[str] | None
) -> None:
    """It reads `pieces` twice: a list's type shows only once all of its rows have been seen."""

    def tables() -> Iterator[Any]:
        for columns, rows in _tables(pieces(), chosen):
            yield pa.table({name: _as_arrow(field, rows) for name, field in columns.items()})

    def fill(file: BinaryIO) -> None:
        schemas = [table.schema for table in tables()]
        schema = pa.unify_schemas(schemas or [pa.schema([])], promote_options="permissive")
        with pq.ParquetWriter(file, schema) as writer:
            for table in tables():
                for name in set(schema.names) - set(table.schema.names):
                    table = table.append_column(name, pa.nulls(len(table)))
                writer.write_table(table.select(schema.names).cast(schema))

    _write(path, fill, "a Parquet column")


def _write(path: Path, fill: Callable[[BinaryIO], None], target: str) -> None:
    def named(file: BinaryIO) -> str:
        fill(file)
        return path.name

    try:
        write_atomically(path.parent, named)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise GatherError(
            f"A field does not fit {target}: {error}. Leave it out with `columns=`."
        ) from error
    except OSError as error:
        raise GatherError(f"{path} cannot be written: {error}") from error


def _tables(pieces: Iterable[Tree], chosen: Sequence[str] | None) -> Iterator[tuple[Table, int]]:
    """Yield the chosen columns of each piece, and their number of rows."""
    names: dict[str, None] = {}
    for piece in pieces:
        columns = _columns(piece)
        names |= dict.fromkeys(columns)
        kept = {name: columns[name] for name in chosen or columns if name in columns}
        counts = {name: len(x) for name, x in (kept or columns).items() if x is not None}
        if kept and len(set(counts.values())) > 1:
            raise GatherError(
                f"A table needs the same rows in each column, but a piece has {counts}. Choose "
                "fields that go together with `columns=`."
            )
        yield kept, max(counts.values(), default=0)
    if missing := [name for name in chosen or () if names and name not in names]:
        raise ArgumentError(
            f"There is no field {missing[0]!r}. The fields are: {', '.join(names)}."
        )


def _columns(piece: Tree) -> Table:
    fields = {path: node for path, node in piece.items() if not isinstance(node, Container)}
    rows = fields.get(())
    if isinstance(rows, list) and all(type(row) is dict for row in rows) and any(rows):
        keys = {key: None for row in rows for key in row}
        fields = {(key,): [row.get(key, _ABSENT) for row in rows] for key in keys}
    columns = {".".join(map(str, path)) or "value": field for path, field in fields.items()}
    if len(columns) < len(fields):
        raise GatherError("Two fields would get one column name. Rename one of them.")
    return columns


def _as_list(field: Any, rows: int) -> Any:
    return [None] * rows if field is None else _as_python(field)


def _as_json(value: Any) -> Any:
    if (plain := _as_python(value)) is value:
        raise TypeError(f"it holds a {type(value).__name__}")
    return plain


def _as_arrow(field: Any, rows: int) -> Any:
    if field is None:
        return pa.nulls(rows)
    if isinstance(field, (list, tuple)):
        return pa.array(map_fields(_as_python, field, describe=_as_list_or_struct))
    array = _as_array(field)
    column = pa.array(array.reshape(-1))
    for dimension in range(array.ndim - 1, 0, -1):
        lists = int(np.prod(array.shape[:dimension]))
        column = pa.LargeListArray.from_arrays(
            np.arange(lists + 1) * array.shape[dimension], column
        )
    return column


def _as_array(field: Any) -> Any:
    if not isinstance(field, torch.Tensor):
        return field
    # Parquet has neither bfloat16 nor float8, and float32 holds them all without loss.
    return (field.float() if field.is_floating_point() and field.itemsize < 4 else field).numpy()


def _as_python(value: Any) -> Any:
    if value is _ABSENT:
        return None
    return value.tolist() if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) else value


def _as_list_or_struct(container: Any) -> Container:
    if isinstance(container, dict):
        return Container("struct", lambda items: {str(key): items[key] for key in items})
    return Container("list", lambda items: list(items.values()))
