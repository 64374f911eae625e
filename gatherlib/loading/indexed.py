"""Map-style data: every rank draws all the indices, and loads only its own batches."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from gatherlib.errors import GatherError
from gatherlib.loading import fingerprint, samplers
from gatherlib.loading.collating import Padding, detached
from gatherlib.loading.dealing import Batch, Turn, padded, remainder_from
from gatherlib.loading.randomness import draw_seed
from gatherlib.loading.shuffles import ArrayBatches
from gatherlib.loading.source import Deal, Drawing, Loaded, Opened, variant

# How far to draw ahead, in samples. Most passes are drawn whole, but a sampler may be endless.
_AHEAD_WITH_LENGTH = 1 << 22
_AHEAD_WITHOUT_LENGTH = 1 << 16
_SAMPLES_PER_TURN = 16  # What a turn itself costs in memory


class _Feed:
    """Stands in for the sampler, and hands a DataLoader the indices of the current pass."""

    indices: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        indices = self.indices
        return (index for index in indices)


class Indexed:
    def __init__(self, loader: DataLoader[Any], even_batches: bool) -> None:
        self._loader = loader
        self._collates = loader.batch_sampler is not None
        self._slot = samplers.slot_of(loader)
        self._sampler: Any = getattr(loader, self._slot)
        size = getattr(self._sampler, "batch_size", None)
        self.pad_to = size if even_batches and isinstance(size, int) else None
        # With a `collate_fn` of the user's, the batch is padded. Otherwise its indices are.
        self._pads_indices = not self._collates or loader.collate_fn is default_collate
        self._collate: Any = loader.collate_fn
        if self.pad_to and not self._pads_indices:
            self._collate = Padding(loader.collate_fn, self.pad_to)
        self._persistent: DataLoader[Any] | None = None
        self._passes = 0

    def open(self, deal: Deal) -> Opened:
        generator = self._loader.generator or torch.default_generator
        before = generator.get_state()
        with deal.drawing():
            turns = deal.turns(
                self._batches_of(self._sampler, self._start_sampler(deal.replayable))
            )
            ahead = _draw_ahead(turns, self._sampler)
        after = generator.get_state()
        furthest = ahead[-1] if ahead else None

        to_load, to_yield = tee(deal.claim(self._all_turns(ahead, turns, deal.drawing)))
        pad_to = self.pad_to if self._pads_indices else None
        batches_to_load = (turn.batch for turn in to_load if not turn.idle)
        indices = (padded(batch.content, batch.rows and pad_to) for batch in batches_to_load)
        # Each rank seeds its workers from its own generator, as the plain loader would. Where
        # the draw above advanced that generator, it has already counted this seed.
        generator.set_state(before)
        batches = self._load(indices)
        if not torch.equal(before, after):
            generator.set_state(after)
        self._passes += 1
        return Opened(self._loaded(to_yield, batches, self._passes), furthest)

    def remainder(self, deal: Deal) -> int | None:
        if not samplers.has_length(self._sampler):
            return None
        try:
            with samplers.rehearsal(self._sampler, self._loader.dataset) as sampler:
                ahead = _draw_ahead(deal.turns(self._batches_of(sampler, sampler)), sampler)
        except samplers.Uncopyable:
            return None  # It is known once the pass has started.
        return remainder_from(ahead[-1] if ahead else None)

    def _start_sampler(self, as_if_new: bool) -> Iterator[Any]:
        """Do as DataLoader does, so that a seed gives the very order of the plain loader."""
        indices: Iterator[Any] = iter(self._sampler)
        if self._persistent is None or as_if_new:
            draw_seed(self._loader.generator)
            if self._loader.num_workers:
                indices = iter(self._sampler)
        return indices

    def _load(self, indices: Iterator[Any]) -> Iterator[Any]:
        loader: Any = self._loader
        is_simple = self._collates and not (loader.num_workers or loader.pin_memory)
        if is_simple and type(loader) is DataLoader:
            # This is all that DataLoader would do, and its iterator costs more than ours.
            draw_seed(loader.generator)
            fetch = getattr(loader.dataset, "__getitems__", None) or partial(_fetch, loader.dataset)
            return map(self._collate, map(fetch, indices))
        inner = self._persistent
        if inner is None:
            inner = variant(loader, collate_fn=self._collate, **{self._slot: _Feed()})
        if inner.persistent_workers:
            self._persistent = inner
        getattr(inner, self._slot).indices = indices
        return iter(inner)

    def _batches_of(self, sampler: Any, indices: Iterable[Any]) -> Iterable[Batch]:
        if ArrayBatches.fits(sampler):
            return ArrayBatches(sampler, self.pad_to)
        return self._batches(indices)

    def _batches(self, indices: Iterable[Any]) -> Iterator[Batch]:
        for place, index in enumerate(indices):
            # A sampler may refill one list or array for each batch.
            index = list(index) if isinstance(index, Iterator) else detached(index)
            if self._collates or _is_batch(index):
                size = len(index) and max(len(index), self.pad_to or 0)
                yield Batch(index, len(index), size, fingerprint.of_indices(index), place)
            else:
                yield Batch(index, None, None, fingerprint.of_value(index), place)

    def _all_turns(
        self, ahead: deque[Turn], turns: Iterator[Turn], drawing: Drawing
    ) -> Iterator[Turn]:
        while ahead:
            turn = ahead.popleft()
            yield turn
            if not ahead and not turn.last:
                with drawing():
                    ahead = _draw_ahead(turns, self._sampler)

    def _loaded(
        self, turns: Iterator[Turn], batches: Iterator[Any], number: int
    ) -> Iterator[Loaded]:
        for turn in turns:
            if self._persistent is not None and number != self._passes:
                raise GatherError(
                    "A later pass has taken over this loader's persistent workers. To run two "
                    "passes at once, prepare the loader twice."
                )
            yield turn, None if turn.idle else _next_batch(batches)


def _fetch(dataset: Any, indices: Iterable[Any]) -> list[Any]:
    return [dataset[index] for index in indices]


def _next_batch(batches: Iterator[Any]) -> Any:
    try:
        return next(batches)
    except StopIteration:
        raise GatherError(
            "The data set or `collate_fn` raised StopIteration, which would end the pass early "
            "on this rank alone. For data of unknown length, use an IterableDataset."
        ) from None


def _is_batch(index: Any) -> bool:
    """Whether a plain sampler's item stands for several samples. A tuple may be one key."""
    if isinstance(index, (torch.Tensor, np.ndarray)):
        return index.ndim == 1 and index.dtype not in (torch.bool, np.bool_)
    return isinstance(index, (list, range))


def _draw_ahead(turns: Iterator[Turn], sampler: Any) -> deque[Turn]:
    budget = _AHEAD_WITH_LENGTH if samplers.has_length(sampler) else _AHEAD_WITHOUT_LENGTH
    ahead: deque[Turn] = deque()
    for turn in turns:
        ahead.append(turn)
        budget -= (turn.round_rows or 0) + _SAMPLES_PER_TURN
        if budget <= 0:
            break
    return ahead
