"""Opens a data set as a stream of rows, through `datasets`."""

import csv
import glob
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import fsspec

from gatherlib.errors import ArgumentError

_BUILDERS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **{".parquet": "parquet", ".arrow": "arrow", ".txt": "text"},
}
_COMPRESSED = {".gz", ".bz2", ".xz", ".zst"}
_ENCODING = "utf-8-sig"
_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 20


def builder_of(source: Any) -> str | None:
    """The kind of file that `source` names, if it names one."""
    if not isinstance(source, (str, os.PathLike)) or Path(source).is_dir():
        return None
    path = Path(source)
    is_compressed = path.suffix.lower() in _COMPRESSED
    return _BUILDERS.get((Path(path.stem) if is_compressed else path).suffix.lower())


def read_rows(
    source: Any, split: str, name: str | None, columns: Iterable[str]
) -> Iterator[dict[str, Any]]:
    """The rows of a file, a folder, a hub name or any iterable. `columns` help find a header."""
    try:
        data = _open(source, split, name, columns) if isinstance(source, (str, Path)) else source
        if not isinstance(data, (datasets.Dataset, datasets.IterableDataset)):
            yield from data
            return
        for batch in data.with_format("arrow").iter(batch_size=1000):
            yield from _to_rows(batch, data.features)
    except ArgumentError:
        raise
    except Exception as error:  # Each reader has errors of its own.
        cause = error.__cause__ or error
        advice = " Save it as UTF-8." if "utf" in str(cause).lower() else ""
        raise ArgumentError(f"{source!s:.200} cannot be read: {cause!s:.400}{advice}") from error


def _to_rows(batch: Any, features: Any) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = batch.to_pylist()
    # Chats whose turns have different keys are kept as JSON text.
    return [features.decode_example(row) for row in rows] if "Json" in str(features) else rows


def _open(source: str | Path, split: str, name: str | None, columns: Iterable[str]) -> Any:
    path, builder = Path(source).expanduser(), builder_of(source)
    if builder and not path.is_file():
        raise ArgumentError(f"There is no file {source}.")
    if builder:
        if not path.stat().st_size:
            raise ArgumentError(f"{source} is empty: it has no rows.")
        if split != "train":
            raise ArgumentError(f"A single file has no split {split!r}. Leave the split out.")
        options = _csv_options(path, columns) if builder == "csv" else {}
        options |= {"encoding": _ENCODING} if builder in ("csv", "text") else {}
        files = glob.escape(str(path.resolve()))
        return datasets.load_dataset(builder, data_files=files, streaming=True, **options)["train"]
    if path.is_file():
        raise ArgumentError(f"{source} is of an unknown kind. Use one of: {', '.join(_BUILDERS)}.")
    if (path / "state.json").exists():
        return datasets.load_from_disk(path)
    if (path / "dataset_dict.json").exists():
        splits = datasets.load_from_disk(path)
    else:
        splits = datasets.load_dataset(str(path if path.exists() else source), name, streaming=True)
    if split not in splits:
        raise ArgumentError(f"There is no split {split!r}. The splits are: {', '.join(splits)}.")
    return splits[split]


def _csv_options(path: Path, columns: Iterable[str]) -> dict[str, Any]:
    """Find the header, under any title rows, and the separator that it is written with."""
    with fsspec.open(glob.escape(str(path)), "rt", compression="infer", encoding=_ENCODING) as file:
        lines = list(islice(file, _LINES_BEFORE_HEADER))
    wanted = set(map(normal_name, columns))
    readings = [
        (number, separator, next(csv.reader([line[:100_000]], delimiter=separator), []))
        for number, line in enumerate(lines)
        for separator in ("\t" + _SEPARATORS if ".tsv" in path.name.lower() else _SEPARATORS)
        if line.strip(_SEPARATORS + " \r\n") and not line.lower().startswith("sep=")
    ]
    if not readings:
        raise ArgumentError(f"{path} is empty.")
    headers = [x for x in readings if wanted & set(map(normal_name, x[2]))] or readings
    number, separator, names = max(
        (x for x in headers if x[0] == headers[0][0]), key=lambda x: len(x[2])
    )
    # pandas would take a row's extra fields for an index, and shift the columns without a word.
    first = next(filter(None, csv.reader(lines[number + 1 :], delimiter=separator)), [])
    if any(first[len(names) :]):
        raise ArgumentError(
            f"{path}: the header on line {number + 1} has {len(names)} fields, but the next row "
            f"has {len(first)}. Put quotes around texts that hold {separator!r}."
        )
    # A text is text, also if it reads "NA" or "007".
    as_text = {name: str for name in names if normal_name(name) in wanted}
    return {
        "sep": separator,
        "skiprows": number,
        "index_col": False if len(first) > len(names) else None,
        "converters": as_text,
        "keep_default_na": False,
        "na_values": [""],
    }


def normal_name(column: str) -> str:
    return column.strip().casefold()
