"""Stands in for a stream's `collate_fn`: the one place that sees a batch's samples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import default_collate, default_convert, get_worker_info

from gatherlib.loading.sources import fingerprint, random_state, seeding
from gatherlib.loading.sources.base import Keeps
from gatherlib.loading.sources.collating import CountingCollate, Shortened
from gatherlib.loading.sources.copying import copy_batch
from gatherlib.loading.sources.hidden_state import may_hold_a_generator
from gatherlib.loading.sources.padding import PaddingCollate
from gatherlib.passes.seeds import batch_seed, pass_seed
from gatherlib.passes.turns import Batch

_PURE = (default_collate, default_convert, list)


@dataclass
class Uncollated:
    """Another rank's batch. It is collated only if this rank needs it as a filler."""

    collate: Callable[[], Batch]


@dataclass
class Recorder:
    """It returns a `Batch`. A worker cannot know whose batch it has, and collates each one."""

    collate: Callable[[Any], Any]
    batched: bool
    pad_to: int | None
    mark: Callable[[Any], int] | None = None
    summed: bool = False
    keeps: Keeps = None
    _place: int = -1
    _seed: int = 0
    _sees_every_batch: bool = True
    """Until the first batch has shown that `collate` need not."""

    def begin(self, mark: Callable[[Any], int] | None, summed: bool, keeps: Keeps) -> None:
        self.mark, self.summed, self.keeps = mark, summed, keeps
        self._place, self._sees_every_batch = -1, True

    def __call__(self, samples: Any) -> Batch:
        is_counted = self.batched and isinstance(samples, list)
        rows = len(samples) if is_counted else None  # Before `collate`, which may change its list
        each = samples if is_counted else [samples]
        bare = Batch(
            None,
            rows,
            rows and max(rows, self.pad_to or 0),
            self.mark(samples) if self.mark else 0,
            sample_sum=sum(map(fingerprint.of_value, each)) if self.summed else 0,
        )
        self._place += 1
        if self._place == 0 and not get_worker_info():
            return self._first(samples, bare)
        if self._sees_every_batch:
            return self._collated(samples, bare)
        collate = partial(self._seeded, samples, bare, batch_seed(self._seed, self._place))
        if self.keeps is None or self.keeps(self._place):
            return collate()
        return bare._replace(content=Uncollated(collate))

    def _first(self, samples: Any, bare: Batch) -> Batch:
        """A `collate` that draws random numbers must see every batch, as in one process."""
        made: list[Batch] = []
        self._seed = pass_seed(random_state.torch_state())
        draws = random_state.draws(lambda: made.append(self._collated(samples, bare)))
        is_pure = self.collate in _PURE
        self._sees_every_batch = draws or (not is_pure and may_hold_a_generator(self.collate))
        return made[0]

    def _seeded(self, samples: Any, bare: Batch, seed: int) -> Batch:
        """It may still draw for some batches, and that must not depend on who has them."""
        if self.collate in _PURE:
            return self._collated(samples, bare)
        with seeding.seeded(seed):
            return self._collated(samples, bare)

    def _collated(self, samples: Any, bare: Batch) -> Batch:
        if bare.rows and self.pad_to:
            batch = PaddingCollate(self.collate, self.pad_to)(samples)
        elif bare.rows and self.collate not in _PURE:
            batch = CountingCollate(self.collate)(samples)
            if type(batch) is Shortened:
                batch, bare = batch.batch, bare._replace(rows=batch.rows, size=batch.rows)
        else:
            batch = self.collate(samples)
        # Later batches are read before this one is used.
        is_fresh = self.collate is default_collate or get_worker_info()
        return bare._replace(content=batch if is_fresh else copy_batch(batch))
