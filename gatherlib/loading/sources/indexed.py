"""Map-style data: every rank draws all the indices, and loads only its own batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from gatherlib.errors import GatherError
from gatherlib.groups import Group
from gatherlib.loading.sources import fingerprint, samplers, seeding
from gatherlib.loading.sources.array_batches import ArrayBatches
from gatherlib.loading.sources.base import Keeps, Loaded, LoadFailure, Reading, Source
from gatherlib.loading.sources.collating import CountingCollate, Shortened
from gatherlib.loading.sources.copying import clone_loader, copy_indices
from gatherlib.loading.sources.padding import PaddingCollate, padded
from gatherlib.loading.sources.random_state import draw_seed
from gatherlib.passes.seeds import batch_seed
from gatherlib.passes.turns import Batch, Turn

# How far a pass may be drawn ahead, in samples. A sampler may be endless.
_AHEAD_WITH_LENGTH = 1 << 22
_AHEAD_WITHOUT_LENGTH = 1 << 16


class _Feed:
    """Stands in for the sampler, and hands a DataLoader the indices of the current pass."""

    indices: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        indices = self.indices
        return (index for index in indices)


class IndexedSource(Source):
    def __init__(self, loader: DataLoader[Any], group: Group, even_batches: bool) -> None:
        super().__init__(loader, group)
        self._collates = loader.batch_sampler is not None
        self._slot = samplers.slot_of(loader)
        self._sampler: Any = getattr(loader, self._slot)
        size = getattr(self._sampler, "batch_size", None)
        self._pad_to = size if even_batches and isinstance(size, int) else None
        self.pads_batches = bool(self._pad_to)
        # With a `collate_fn` of the user's, the batch is padded. Otherwise its indices are.
        self._pads_indices = not self._collates or loader.collate_fn is default_collate
        self._collate: Any = loader.collate_fn
        if self._pad_to and not self._pads_indices:
            self._collate = PaddingCollate(loader.collate_fn, self._pad_to)
        elif self._collates and loader.collate_fn not in (default_collate, list):
            self._collate = CountingCollate(loader.collate_fn)
        self._persistent: DataLoader[Any] | None = None
        self._passes = self._seed = 0

    def open(self, is_compared: bool, is_resumable: bool, keeps: Keeps = None) -> Reading:
        generator = self.loader.generator or torch.default_generator
        before = generator.get_state()

        def load(turns: Iterator[Turn]) -> Iterator[Loaded]:
            to_load, to_yield = tee(turns)
            # Each rank seeds its workers from its own generator, as the plain loader would. Where
            # drawing the indices advanced that generator, it has already counted this seed.
            after = generator.get_state()
            generator.set_state(before)
            next_batch = self._load((turn.batch for turn in to_load if not turn.idle), self._seed)
            if not torch.equal(before, after):
                generator.set_state(after)
            self._passes += 1
            return self._loaded(to_yield, next_batch, self._passes)

        return self._reading(self._sampler, partial(self._start_sampler, is_resumable), load)

    @contextmanager
    def rehearsal(self) -> Iterator[Reading | None]:
        if not samplers.has_length(self._sampler):
            yield None
            return
        with samplers.unsplit(self.splitters), samplers.rehearsal(self.loader) as copy:
            yield self._reading(copy, partial(samplers.started, copy), iter)

    def select(self, batch: Batch, rows: list[int]) -> Batch:
        indices = batch.content
        chosen = indices[rows] if hasattr(indices, "dtype") else [indices[row] for row in rows]
        return batch._replace(content=chosen, indices=chosen, rows=len(rows), size=len(rows))

    def _reading(self, sampler: Any, start: Any, load: Any) -> Reading:
        ahead = _AHEAD_WITH_LENGTH if samplers.has_length(sampler) else _AHEAD_WITHOUT_LENGTH
        if ArrayBatches.fits(sampler):
            return Reading(ArrayBatches(sampler, self._pad_to, start), load, ahead)
        return Reading(self._batches(start), load, ahead)

    def _start_sampler(self, as_if_new: bool) -> Iterator[Any]:
        """Do as DataLoader does, so that a seed gives the very order of the plain loader."""
        indices = samplers.started(self._sampler)
        if self._persistent is None or as_if_new:
            self._seed = draw_seed(self.loader.generator)
            if self.loader.num_workers:
                indices = samplers.started(self._sampler)
        else:  # With persistent workers, DataLoader draws no seed for a later pass.
            self._seed = batch_seed(self._seed, -2)
        return indices

    def _batches(self, start: Any) -> Iterator[Batch]:
        is_watched = self.is_checked and not self.loader.num_workers
        indices = samplers.without_steering(start(), self.loader.dataset) if is_watched else start()
        for place, index in enumerate(indices):
            # A sampler may refill one list or array for each batch.
            index = list(index) if isinstance(index, Iterator) else copy_indices(index)
            if self._collates or _is_batch(index):
                size = len(index) and max(len(index), self._pad_to or 0)
                yield Batch(index, len(index), size, fingerprint.of_indices(index), place, 0, index)
            else:
                yield Batch(index, None, None, fingerprint.of_value(index), place, 0, [index])

    def _load(self, batches: Iterator[Batch], pass_seed: int) -> Callable[[Batch], Any]:
        """Start loading `batches`. Returns a function to call with each of them in turn."""
        loader, pad_to = self.loader, self._pad_to if self._pads_indices else None
        may_draw = seeding.may_draw(loader.dataset, loader.collate_fn)

        def indices_of(batch: Batch) -> Any:
            indices = padded(batch.content, batch.rows and pad_to)
            if may_draw and loader.num_workers:
                return seeding.SeededIndex(batch_seed(pass_seed, batch.place), indices)
            return indices

        def next_seeded(batch: Batch) -> Any:
            with seeding.seeded(batch_seed(pass_seed, batch.place)):
                return next(loaded)

        loaded = self._iterate(map(indices_of, batches))
        return next_seeded if may_draw and not loader.num_workers else lambda _: next(loaded)

    def _iterate(self, indices: Iterator[Any]) -> Iterator[Any]:
        loader = self.loader
        is_simple = self._collates and not (loader.num_workers or loader.pin_memory)
        if is_simple and type(loader) is DataLoader:
            # This is all that DataLoader would do, and its iterator costs more than ours.
            draw_seed(loader.generator)
            fetch = getattr(loader.dataset, "__getitems__", None) or partial(_fetch, loader.dataset)
            return map(self._collate, map(fetch, indices))
        inner = self._persistent
        if inner is None:
            inner = clone_loader(loader, collate_fn=self._collate, **{self._slot: _Feed()})
        if inner.persistent_workers:
            self._persistent = inner
        getattr(inner, self._slot).indices = indices
        return iter(inner)

    def _loaded(self, turns: Iterator[Turn], next_batch: Any, number: int) -> Iterator[Loaded]:
        for turn in turns:
            if self._persistent is not None and number != self._passes:
                raise GatherError(
                    "A later pass has taken over this loader's persistent workers. To run two "
                    "passes at once, prepare the loader twice."
                )
            batch = None if turn.idle else _caught(next_batch, turn.batch)
            if type(batch) is Shortened:
                batch, rows = batch
                turn = turn._replace(batch=turn.batch._replace(rows=rows, size=rows))
            yield turn, batch


def _fetch(dataset: Any, indices: Iterable[Any]) -> list[Any]:
    return [dataset[index] for index in indices]


def _caught(load: Callable[[Batch], Any], batch: Batch) -> Any:
    try:
        return load(batch)
    except StopIteration:
        raise GatherError(
            "The data set or `collate_fn` raised StopIteration, which would end the pass early "
            "on this rank alone. For data of unknown length, use an IterableDataset."
        ) from None
    except Exception as error:  # The reader raises it. Raised here, it would end the pass.
        return LoadFailure([error])


def _is_batch(index: Any) -> bool:
    """Whether a plain sampler's item stands for several samples. A tuple may be one key."""
    if isinstance(index, (torch.Tensor, np.ndarray)):
        return index.ndim == 1 and index.dtype not in (torch.bool, np.bool_)
    return isinstance(index, (list, range))
