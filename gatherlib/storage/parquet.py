"""Exports pieces as one Parquet table."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.payload.containers import Container
from gatherlib.payload.tree import map_fields
from gatherlib.storage.batch_files import write_atomically


class Fields(dict[tuple[Any, ...], Any]):
    """Nested fields, by their paths."""

    @classmethod
    def of(cls, items: dict[Any, Any]) -> "Fields":
        nested = {key: x if isinstance(x, cls) else {(): x} for key, x in items.items()}
        return cls({(key, *path): x for key in nested for path, x in nested[key].items()})


def export(pieces: Callable[[], Iterable[Any]], path: Path, columns: Sequence[str] | None) -> None:
    """It reads `pieces` twice: a list's type shows only once all of its rows have been seen."""
    try:
        schemas = [_table(piece, columns).schema for piece in pieces()]
        schema = pa.unify_schemas(schemas or [pa.schema([])], promote_options="permissive")

        def fill(file: BinaryIO) -> str:
            with pq.ParquetWriter(file, schema) as writer:
                for piece in pieces():
                    writer.write_table(_table(piece, columns).cast(schema))
            return path.name

        write_atomically(path.parent, fill)
    except (pa.ArrowException, OverflowError) as error:
        raise GatherError(
            f"A field does not fit a Parquet column: {error}. Leave it out with `columns=`."
        ) from error
    except OSError as error:
        raise GatherError(f"{path} cannot be written: {error}") from error


def _table(piece: Any, columns: Sequence[str] | None) -> Any:
    fields = piece if isinstance(piece, Fields) else {(): piece}
    names = {".".join(map(str, path)) or "value": path for path in fields}
    if len(names) < len(fields):
        raise GatherError("Two fields would get one column name. Rename one of them.")
    if missing := [name for name in columns or () if name not in names]:
        raise ArgumentError(
            f"There is no field {missing[0]!r}. The fields are: {', '.join(names)}."
        )
    chosen = {name: fields[names[name]] for name in columns or names}
    counts = {name: len(field) for name, field in chosen.items() if field is not None}
    if len(set(counts.values())) > 1:
        raise GatherError(
            f"A table needs the same rows in each column, but a piece has {counts}. Choose fields "
            "that go together with `columns=`."
        )
    rows = max(counts.values(), default=0)
    return pa.table({name: _column(field, rows) for name, field in chosen.items()})


def _column(field: Any, rows: int) -> Any:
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
    return value.tolist() if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) else value


def _as_list_or_struct(container: Any) -> Container:
    if isinstance(container, dict):
        return Container("struct", lambda items: {str(key): items[key] for key in items})
    return Container("list", lambda items: list(items.values()))
