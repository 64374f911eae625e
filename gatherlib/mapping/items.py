"""The input of `map_batches`: loads its items, puts them in order, and tells when one changes."""

from collections.abc import Callable
from hashlib import blake2b
from typing import Any

import numpy as np

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.exchange import engine
from gatherlib.groups import Group
from gatherlib.loading.sources import fingerprint, random_state, seeding
from gatherlib.passes.seeds import batch_seed
from gatherlib.payload.containers import Container
from gatherlib.payload.tree import flatten

_LOADED_AT_ONCE = 256
_SCALARS = frozenset({int, float, str, bool, type(None)})


class Items:
    """Every rank of `group` makes one, and calls `longest_first` and `checksums`."""

    def __init__(self, data: Any, group: Group, seed: int) -> None:
        self._data, self._group, self._seed = data, group, seed
        self._may_draw, self._has_drawn = seeding.may_draw(data, list), False

    def load(self, indices: list[int]) -> list[Any]:
        """An item that is augmented has a seed of its own, and so is the same in any batch."""
        if not self._may_draw:
            return self._fetch(indices)
        if not self._has_drawn:  # Seeding each item is slow, and most data sets do not need it.
            items: list[Any] = []
            self._has_drawn = random_state.draws(lambda: items.extend(self._fetch(indices)))
            if not self._has_drawn:
                return items
        return list(map(self._load_seeded, indices))

    def longest_first(self, indices: Any, sort_by: Callable[[Any], Any]) -> Any:
        """Return `indices` by falling key. Those with equal keys keep their order."""

        def keys_of(own: Any) -> Any:
            keys = np.asarray(self._applied(sort_by, own))
            if keys.dtype.kind not in ("biufU" if keys.ndim == 1 else "biuf"):
                raise ArgumentError("`sort_by` must return a number, or a tuple of numbers.")
            return keys.reshape(len(own), -1)

        keys = self._shared_out("sorting the items", keys_of, indices)
        # A stable rising sort of the reversed items, reversed again.
        return indices[::-1][np.lexsort(keys[::-1].T[::-1])][::-1] if len(indices) else indices

    def checksums(self, indices: Any) -> Any:
        def of(own: Any) -> Any:
            return np.frombuffer(b"".join(self._applied(checksum, own)), np.int64)

        return self._shared_out("comparing the items with a folder", of, indices)

    def _shared_out(self, where: str, compute: Callable[[Any], Any], indices: Any) -> Any:
        """Each rank computes an array for a part of `indices`, and all get the whole."""
        own = np.array_split(indices, self._group.size)[self._group.rank]
        call = engine.Call(where, may_wait_long=True)
        parts = engine.share_result(self._group, call, lambda: [compute(own)] if len(own) else [])
        return np.concatenate([x for part in parts for x in part] or [indices])

    def _applied(self, function: Callable[[Any], Any], indices: Any) -> list[Any]:
        values: list[Any] = []
        for start in range(0, len(indices), _LOADED_AT_ONCE):
            part = indices[start : start + _LOADED_AT_ONCE].tolist()
            items = None
            try:
                items = self.load(part)
                values.extend(map(function, items))
            except Exception as error:  # The user's code may raise anything.
                where = f"`sort_by` raised {error!r} at item {indices[len(values)]}."
                if items is None or function is checksum:
                    where = f"Loading one of the items {part[0]} to {part[-1]} raised {error!r}."
                raise GatherError(where) from error
        return values

    def _fetch(self, indices: list[int]) -> list[Any]:
        fetch = getattr(self._data, "__getitems__", None)
        return list(fetch(indices) if fetch else map(self._data.__getitem__, indices))

    def _load_seeded(self, index: int) -> Any:
        seeding.seed_globals(batch_seed(~self._seed, index))
        return self._data[index]


def checksum(item: Any) -> bytes:
    """Return 8 bytes that change with the item. Folders hold them, so they must not change."""
    text, salt = item, b""
    if type(item) is not str:
        fields = flatten(item, lambda value, _: _is_flat(value)).items()
        text, salt = ascii([(fingerprint.of_value(at), _described(x)) for at, x in fields]), b"nest"
    return blake2b(text.encode(errors="surrogatepass"), digest_size=8, salt=salt).digest()


def _is_flat(value: Any) -> bool:
    return type(value) in (list, tuple) and _SCALARS.issuperset(map(type, value))


def _described(field: Any) -> Any:
    if isinstance(field, Container):
        return field.name.rpartition(":")[2]
    if type(field) in _SCALARS or _is_flat(field):
        return field
    form = [str(getattr(field, name, "")) for name in ("dtype", "shape", "width")]
    return type(field).__name__, *form, fingerprint.of_value(field)
