"""Judges from a loop's earlier gathers whether data is of its latest batch.

A field's *kind* is its path, its dtype, and whether it is a scalar. Several fields of one kind in a
step are told apart by their turn, so a gather vouches only for the ones that are like it.
"""

from collections import Counter
from typing import Any, NamedTuple

from gatherlib.passes.step import Step
from gatherlib.payload.rows import row_counts
from gatherlib.payload.tree import Path, Tree, show

Kind = tuple[Path, Any, bool]


class Field(NamedTuple):
    kind: Kind
    rows: int | None


def fields_of(tree: Tree) -> list[Field]:
    """Return the kind and the rows of each field. One without rows has no dtype to speak of."""
    fields = []
    for path, rows in row_counts(tree):
        dtype = None if rows == 0 else getattr(tree[path], "dtype", type(tree[path]))
        fields.append(Field((path, getattr(dtype, "kind", dtype), rows is None), rows))
    return fields


class KindHistory:
    """The kinds that one loop has gathered. `logged` is shared by all loops over its loader."""

    def __init__(self, logged: Counter[Kind]) -> None:
        self._logged = logged
        """Scalars that were gathered at one step and not at the next, and less often than steps."""
        self._now: Counter[Kind] = Counter()
        self._first = self._previous = self._now
        self._in_all: Counter[Kind] = Counter()
        self._not_per_sample: set[Kind] = set()
        self._steps = 0

    def begin_step(self) -> None:
        if self._steps and (self._now or self._previous or self._now is self._first):
            for kind in self._not_per_sample:
                times = self._previous[kind]
                if times > self._now[kind] and self._is_sparse(kind):
                    self._logged[kind] = max(self._logged[kind], times)
            self._previous, self._now = self._now, Counter()
        self._steps += 1

    def skip_step(self) -> None:
        """Note a whole step without a gather, such as the one between two windows."""
        self.begin_step()
        self.begin_step()

    def note(self, fields: list[Field], step: Step) -> None:
        """Record a gather that was accepted."""
        for kind, rows in fields:
            self._now[kind] += 1
            self._in_all[kind] += 1
            if rows is None or rows != step.size:
                self._not_per_sample.add(kind)

    @property
    def has_rows_per_sample(self) -> bool:
        return not self._not_per_sample.issuperset(self._in_all)

    def fits(self, fields: list[Field], step: Step) -> bool:
        """Whether each field has one row per sample, or is of a kind that never had."""
        return all(rows == step.size or kind in self._not_per_sample for kind, rows in fields)

    def doubt(self, fields: list[Field], step: Step, has_padding: bool) -> str | None:
        """Return why the data may not be of `step`, if it may not."""
        for kind, rows in fields:
            if rows == 0 or self._steps == 1:
                continue
            turn, is_single = self._now[kind], rows in (None, 1)
            if not (is_single or rows == step.size or _times(self._previous, kind) > turn):
                return (
                    f"{show(kind[0])} has {rows} rows, and the step before gathered nothing like "
                    "it, so it may be of other batches"
                )
            is_logged = is_single and self._logged[kind] > turn
            if has_padding and not (is_logged or _times(self._first, kind) > turn):
                return (
                    f"This round has padding, and the first step gathered nothing like "
                    f"{show(kind[0])}, so it may be a total, or of a batch that was read earlier"
                )
        return None

    def _is_sparse(self, kind: Kind) -> bool:
        # A loop that reads several batches, and then works through them, gathers once for each.
        # Gathers of this kind that come at every step are not counted.
        return self._in_all[kind] - self._now[kind] * self._steps < self._steps - 1


def _times(gathered: Counter[Kind], kind: Kind) -> int:
    """How often a step gathered this kind. A field without rows may have been of any dtype."""
    return gathered[kind] + gathered[kind[0], None, False] * (not kind[2])
