"""Describes fields without their contents, and decides whether batches can be joined."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.payload import containers
from gatherlib.payload.codecs import dense
from gatherlib.payload.padding import Padding
from gatherlib.payload.tree import Path, Tree, show

Encoding: TypeAlias = Literal["container", "none", "tensor", "array", "special", "list", "plain"]
"""A "special" tensor and a "list" are pickled. "plain" is a list in JSON, as a folder names it."""


class FieldSpec(NamedTuple):
    """One node of one batch's data."""

    encoding: Encoding
    dtype: str = ""
    shape: tuple[int, ...] = ()
    buffers: int = 0
    on_device: bool = False
    classes: tuple[str, ...] = ()
    """Those that a receiver needs to unpickle it."""

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    def __str__(self) -> str:
        match self.encoding:
            case "none":
                return "None"
            case "container":
                return self.dtype.rpartition(":")[2]
            case "list" | "plain":
                return f"{self.dtype} of {self.rows} rows" if self.shape else "a single value"
            case "array":
                return f"NumPy {np.dtype(self.dtype)} of shape {self.shape}"
        return f"{self.dtype} of shape {self.shape}"


Layout: TypeAlias = tuple[tuple[Path, FieldSpec], ...]
"""The specs of one batch's data, parents first."""

Attribute: TypeAlias = Callable[[list[str]], str]
"""Given a text for each layout, says whose each is."""


class _Conflict(Exception):
    """Why the specs at one path cannot be joined, and the way out."""


def agree(
    layouts: Sequence[Layout], padding: Padding, attribute: Attribute, error: type[GatherError]
) -> dict[Path, FieldSpec]:
    """Return the spec that holds every layout's rows, for each path, or raise `error`."""
    tables = [dict(layout) for layout in layouts]
    agreed = tables[0]
    if len(tables) == 1:
        return agreed
    agreed = {}
    has_same_paths = all(table.keys() == tables[0].keys() for table in tables)
    for path in tables[0]:
        specs = [table[path] for table in tables]
        try:
            distinct = list(dict.fromkeys(specs))
            pad = padding.value_for(path)
            agreed[path] = _common_spec(distinct, pad) if distinct[1:] else specs[0]
        except _Conflict as conflict:
            problem, way_out = conflict.args
            found = attribute([str(spec) for spec in specs])
            raise error(f"{show(path)} {problem}:{found}\n{way_out}") from None
        is_suspect = agreed[path].encoding == "container" and not has_same_paths
        if is_suspect and (difference := _key_difference(path, tables, attribute)):
            raise error(difference)
    return agreed


def common_layout(layouts: Iterable[Layout], padding: Padding) -> Layout:
    """The layout that holds all of `layouts`. It is empty if there is none."""
    distinct = list(dict.fromkeys(filter(None, layouts)))

    def attribute(texts: list[str]) -> str:
        return "".join(f"\n  some batches: {text}" for text in list(dict.fromkeys(texts))[:8])

    return tuple(agree(distinct, padding, attribute, ArgumentError).items()) if distinct else ()


def stored_template(layout: Layout) -> Tree:
    """Return the containers of a layout that was read from a file."""
    names = {path: spec.dtype for path, spec in layout if spec.encoding == "container"}
    return {path: containers.already_loaded(name) for path, name in names.items()}


def classes_in(layout: Layout) -> Iterator[str]:
    """The user's own classes that it takes to rebuild the data."""
    for _, spec in layout:
        yield from spec.classes
        if spec.encoding == "container" and not spec.dtype.startswith("builtins:"):
            yield spec.dtype


def _key_difference(path: Path, tables: list[dict[Path, FieldSpec]], attribute: Attribute) -> str:
    keys = [{child[-1] for child in table if child and child[:-1] == path} for table in tables]
    if all(these == keys[0] for these in keys):
        return ""
    if tables[0][path].dtype in ("builtins:list", "builtins:tuple"):
        found = attribute([f"{len(these)} items" for these in keys])
        return (
            f"{show(path)} has different numbers of fields:{found}\n"
            "If its items are samples, pass `gatherlib.Rows(items)`."
        )
    shared = set.intersection(*keys)
    extras = [", ".join(sorted(map(repr, these - shared))) for these in keys]
    found = attribute([f"has {extra}" if extra else "has none of those" for extra in extras])
    return (
        f"{show(path)} has different keys:{found}\n"
        "Give every batch the same keys; a field may have no rows."
    )


def _common_spec(specs: list[FieldSpec], pad_value: Any) -> FieldSpec:
    # What is empty has no say: `torch.tensor([])` is float32 and 1-d only for want of elements.
    with_rows = [spec for spec in specs if spec.rows]
    if not with_rows:
        return max(specs, key=lambda spec: len(spec.shape))
    with_elements = [spec for spec in with_rows if 0 not in spec.shape] or with_rows[:1]
    model = with_elements[0]
    voters = with_rows if model.buffers else specs
    if any(spec.encoding != model.encoding for spec in voters):
        raise _Conflict(
            "holds different kinds of data",
            "Give every batch the same structure. For one tensor per sample, pass "
            "`gatherlib.Rows(items)`.",
        )
    if any(spec.dtype != model.dtype for spec in with_elements):
        raise _Conflict("has different types", "Convert it to one type first.")
    if any(len(spec.shape) != len(model.shape) for spec in with_rows):
        raise _Conflict(
            "has different numbers of dimensions",
            "Keep dimension 0 in every batch: a bare `squeeze()` removes it from a batch of one.",
        )
    widths = {spec.shape[1:] for spec in with_rows}
    model = model._replace(on_device=any(spec.on_device for spec in with_rows))
    if len(widths) == 1:
        return model
    _check_padding(model, pad_value)
    return model._replace(shape=(model.rows, *map(max, zip(*widths, strict=True))))


def _check_padding(spec: FieldSpec, pad_value: Any) -> None:
    problem = "differs in shape beyond dimension 0"
    if spec.encoding == "special" and spec.dtype.startswith("torch."):
        raise _Conflict(problem, "Only dense tensors can be padded. Convert it first.")
    if pad_value is None:
        raise _Conflict(
            problem, "Pass `pad_value=` (one value, or one per key) to pad it to the largest size."
        )
    if spec.encoding != "special" and not (
        isinstance(pad_value, Hashable) and _holds(spec.encoding, spec.dtype, pad_value)
    ):
        raise _Conflict(
            f"{problem}, and its dtype cannot hold the pad value {pad_value!r}",
            "Give it a value of its own, with `pad_value={key: value, ...}`.",
        )


@lru_cache(maxsize=64, typed=True)
def _holds(encoding: Encoding, dtype: str, value: Any) -> bool:
    """Whether `value` survives in this dtype: -100 would become True, or 156."""
    try:
        if encoding == "tensor":
            stored = torch.full((), value, dtype=dense.torch_dtype(dtype), device="cpu").item()
        else:
            stored = np.array(value, dtype).item()
        if isinstance(stored, float):  # Rounding is fine, overflow is not.
            return math.isfinite(stored) == math.isfinite(value)
        return not isinstance(stored, int) or bool(stored == value)
    except (OverflowError, RuntimeError, TypeError, ValueError):
        return False
