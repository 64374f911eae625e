"""Watches every DataLoader of this process, and changes nothing that it yields."""

import sysconfig
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from numbers import Integral
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gatherlib.auditing.findings import Drawn
from gatherlib.loading.checks import content
from gatherlib.loading.sources import fingerprint, samplers
from gatherlib.payload.rows import common_rows

_LIBRARIES = (
    *(sysconfig.get_path(x) for x in ("stdlib", "purelib")),
    str(Path(__file__).parents[1]),
    "<",
)


@dataclass
class _Pass:
    loader: DataLoader[Any]
    asked: deque[Any] = field(default_factory=deque)
    """The indices of batches that workers are loading ahead."""
    indices: list[Any] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    samples: int = 0
    steps: int = 0
    has_ended: bool = False


class Recorder:
    """It keeps each loader's first whole pass, or else its longest."""

    def __init__(self) -> None:
        self._names: WeakKeyDictionary[DataLoader[Any], str] = WeakKeyDictionary()
        self._made_at: dict[str, int] = {}
        self._kept: dict[str, _Pass] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        iterator: Any = _BaseDataLoaderIter
        patches = [
            (DataLoader, "__init__", self._made),
            (iterator, "__init__", self._started),
            (iterator, "_reset", self._restarted),
            (iterator, "_next_index", self._asked),
            (iterator, "__next__", self._yielded),
        ]
        originals = [getattr(cls, name) for cls, name, _ in patches]
        for (cls, name, around), original in zip(patches, originals, strict=True):
            setattr(cls, name, _method(around, original))
        try:
            yield
        finally:
            for (cls, name, _), original in zip(patches, originals, strict=True):
                setattr(cls, name, original)

    def report(self) -> dict[str, Drawn]:
        """Return what each loader has drawn. It loads a few samples, so the script must be over."""
        return {name: _described(kept) for name, kept in self._kept.items()}

    def _made(self, original: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        frames = [x for x in traceback.extract_stack() if not x.filename.startswith(_LIBRARIES)]
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "a library"
        number = self._made_at[place] = self._made_at.get(place, 0) + 1
        self._names[loader] = place if number == 1 else f"{place} (no. {number} made there)"

    def _started(self, original: Any, iterator: Any, loader: DataLoader[Any]) -> None:
        original(iterator, loader)
        iterator._audited = _Pass(loader)

    def _restarted(
        self, original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        iterator._audited = _Pass(loader)  # Persistent workers keep their iterator.
        original(iterator, loader, *args, **kwargs)

    def _asked(self, original: Any, iterator: Any) -> Any:
        index = original(iterator)
        iterator._audited.asked.append(_keys(index, iterator._audited.loader))
        return index

    def _yielded(self, original: Any, iterator: Any) -> Any:
        current: _Pass = iterator._audited
        name = self._names.get(current.loader)
        kept = self._kept.get(name or "")
        is_wanted = name is not None and not (kept and kept.has_ended)
        try:
            batch = original(iterator)
        except StopIteration:
            current.has_ended = True
            if name and is_wanted:
                self._kept[name] = current
            raise
        finally:
            keys = current.asked.popleft() if current.asked else []
        if name and is_wanted:
            current.steps += 1
            if samplers.is_stream(current.loader):
                current.samples += common_rows(batch) or 1
                current.checksums.append(fingerprint.of_value(batch))
            else:
                current.indices += keys
            if not kept or kept.steps < current.steps:
                self._kept[name] = current
        return batch


def _method(around: Any, original: Any) -> Any:
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return method


def _keys(index: Any, loader: DataLoader[Any]) -> list[Any]:
    index = index.tolist() if hasattr(index, "tolist") else index
    is_many = isinstance(index, (list, range)) or (
        loader.batch_sampler is not None and type(index) is tuple
    )
    return [int(x) if isinstance(x, Integral) else repr(x) for x in (index if is_many else [index])]


def _described(kept: _Pass) -> Drawn:
    loader, indices = kept.loader, kept.indices
    is_whole = kept.has_ended or kept.steps == samplers.length_of(loader)
    drops = bool(loader.drop_last or getattr(loader.batch_sampler, "drop_last", False))
    size = samplers.length_of(loader.dataset)
    if samplers.is_stream(loader):
        return Drawn(size, None, kept.samples, kept.steps, is_whole, drops, kept.checksums, {})
    random = content.random_fields(loader)
    stable = {name: x for name, x in content.checksums(loader).items() if name not in random}
    return Drawn(size, indices, len(indices), kept.steps, is_whole, drops, [], stable)
