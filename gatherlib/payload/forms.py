"""Describes fields without their contents, and decides whether batches can be joined."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from gatherlib.errors import GatherError
from gatherlib.payload import dense
from gatherlib.payload.tree import Path, show

Kind: TypeAlias = Literal["container", "none", "tensor", "array", "special", "list", "plain"]
"""The last three are rebuilt from objects: "plain" is a list in JSON, the others are pickled."""


class Form(NamedTuple):
    """One node of one batch's data."""

    kind: Kind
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
        match self.kind:
            case "none":
                return "None"
            case "container":
                return self.dtype.rpartition(":")[2]
            case "list" | "plain":
                return f"{self.dtype} of {self.rows} rows" if self.shape else "a single value"
            case "array":
                return f"NumPy {np.dtype(self.dtype)} of shape {self.shape}"
        return f"{self.dtype} of shape {self.shape}"


Layout: TypeAlias = tuple[tuple[Path, Form], ...]
"""The forms of one batch's data, parents first."""

Attribute: TypeAlias = Callable[[list[str]], str]
"""Given a text for each layout, says whose each is."""


class _Conflict(Exception):
    """Why the forms at one path cannot be joined, and the way out."""


def agree(layouts: Sequence[Layout], pad_value: Any, attribute: Attribute) -> dict[Path, Form]:
    """The form that holds every layout's rows, for each path. Its row count means nothing."""
    tables = [dict(layout) for layout in layouts]
    agreed = tables[0]
    if len(tables) == 1:
        return agreed
    agreed = {}
    has_same_paths = all(table.keys() == tables[0].keys() for table in tables)
    for path in tables[0]:
        forms = [table[path] for table in tables]
        try:
            distinct = list(dict.fromkeys(forms))
            pad = pad_for(path, pad_value)
            agreed[path] = _common_form(distinct, pad) if distinct[1:] else forms[0]
        except _Conflict as conflict:
            problem, way_out = conflict.args
            found = attribute([str(form) for form in forms])
            raise GatherError(f"{show(path)} {problem}:{found}\n{way_out}") from None
        if agreed[path].kind == "container" and not has_same_paths:
            _check_keys(path, tables, attribute)
    return agreed


def common_layout(layouts: Iterable[Layout], pad_value: Any) -> Layout:
    """The layout that holds all of `layouts`. It is empty if there is none."""
    distinct = list(dict.fromkeys(filter(None, layouts)))

    def attribute(texts: list[str]) -> str:
        return "".join(f"\n  some batches: {text}" for text in list(dict.fromkeys(texts))[:8])

    return tuple(agree(distinct, pad_value, attribute).items()) if distinct else ()


def containers_in(layout: Layout) -> list[tuple[Path, str]]:
    return [(path, form.dtype) for path, form in layout if form.kind == "container"]


def classes_in(layout: Layout) -> Iterator[str]:
    """The user's own classes that it takes to rebuild the data."""
    for _, form in layout:
        yield from form.classes
        if form.kind == "container" and not form.dtype.startswith("builtins:"):
            yield form.dtype


def pad_for(path: Path, pad_value: Any) -> Any:
    """The pad value of one field. Of the keys on its path, the innermost that has one counts.

    >>> pad_for(("out", "ids"), 0), pad_for(("out", "ids"), {"out": 0, "ids": -100})
    (0, -100)
    """
    if not isinstance(pad_value, Mapping):
        return pad_value
    found = None
    for key in path:
        if isinstance(pad_value.get(key), Mapping):
            pad_value = pad_value[key]
        else:
            found = pad_value.get(key, found)
    return found


def _check_keys(path: Path, tables: list[dict[Path, Form]], attribute: Attribute) -> None:
    keys = [{child[-1] for child in table if child and child[:-1] == path} for table in tables]
    if all(these == keys[0] for these in keys):
        return
    if tables[0][path].dtype in ("builtins:list", "builtins:tuple"):
        found = attribute([f"{len(these)} items" for these in keys])
        raise GatherError(
            f"{show(path)} has different numbers of fields:{found}\n"
            "If its items are samples, pass `gatherlib.Rows(items)`."
        )
    shared = set.intersection(*keys)
    extras = [", ".join(sorted(map(repr, these - shared))) for these in keys]
    found = attribute([f"has {extra}" if extra else "has none of those" for extra in extras])
    raise GatherError(
        f"{show(path)} has different keys:{found}\n"
        "Give every batch the same keys; a field may have no rows."
    )


def _common_form(forms: list[Form], pad_value: Any) -> Form:
    # What is empty has no say: `torch.tensor([])` is float32 and 1-d only for want of elements.
    with_rows = [form for form in forms if form.rows]
    if not with_rows:
        return max(forms, key=lambda form: len(form.shape))
    with_elements = [form for form in with_rows if 0 not in form.shape] or with_rows[:1]
    model = with_elements[0]
    voters = with_rows if model.buffers else forms
    if any(form.kind != model.kind for form in voters):
        raise _Conflict(
            "holds different kinds of data",
            "Give every batch the same structure. For one tensor per sample, pass "
            "`gatherlib.Rows(items)`.",
        )
    if any(form.dtype != model.dtype for form in with_elements):
        raise _Conflict("has different types", "Convert it to one type first.")
    if any(len(form.shape) != len(model.shape) for form in with_rows):
        raise _Conflict(
            "has different numbers of dimensions",
            "Keep dimension 0 in every batch: a bare `squeeze()` removes it from a batch of one.",
        )
    widths = {form.shape[1:] for form in with_rows}
    model = model._replace(on_device=any(form.on_device for form in forms))
    if len(widths) == 1:
        return model
    _check_padding(model, pad_value)
    return model._replace(shape=(model.rows, *map(max, zip(*widths, strict=True))))


def _check_padding(form: Form, pad_value: Any) -> None:
    problem = "differs in shape beyond dimension 0"
    if form.kind == "special" and form.dtype.startswith("torch."):
        raise _Conflict(problem, "Only dense tensors can be padded. Convert it first.")
    if pad_value is None:
        raise _Conflict(
            problem, "Pass `pad_value=` (one value, or one per key) to pad it to the largest size."
        )
    if form.kind != "special" and not (
        isinstance(pad_value, Hashable) and _holds(form.kind, form.dtype, pad_value)
    ):
        raise _Conflict(
            f"{problem}, and its dtype cannot hold the pad value {pad_value!r}",
            "Give it a value of its own, with `pad_value={key: value, ...}`.",
        )


@lru_cache(maxsize=64, typed=True)
def _holds(kind: Kind, dtype: str, value: Any) -> bool:
    """Whether `value` survives in this dtype: -100 would become True, or 156."""
    try:
        if kind == "tensor":
            stored = torch.full((), value, dtype=dense.torch_dtype(dtype), device="cpu").item()
        else:
            stored = np.array(value, dtype).item()
        if isinstance(stored, float):  # Rounding is fine, overflow is not.
            return math.isfinite(stored) == math.isfinite(value)
        return not isinstance(stored, int) or bool(stored == value)
    except (OverflowError, RuntimeError, TypeError, ValueError):
        return False
