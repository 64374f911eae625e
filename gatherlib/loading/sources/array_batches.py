"""torch's own samplers as one array, so that a rank need not walk through the others' batches."""

from collections.abc import Callable, Iterator
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from gatherlib.loading.sources.random_state import draw_seed
from gatherlib.passes.turns import Batch, Round


class ArrayBatches:
    """The batches of a BatchSampler over a SequentialSampler, or a plain RandomSampler."""

    def __init__(self, batcher: BatchSampler, pad_to: int | None, start: Callable[[], Any]) -> None:
        self._batcher, self._pad_to, self._start = batcher, pad_to, start

    @staticmethod
    def fits(batcher: Any) -> bool:
        sampler: Any = batcher.sampler if type(batcher) is BatchSampler else None
        if type(sampler) is RandomSampler:
            return (
                not sampler.replacement and sampler.num_samples == len(sampler.data_source) < 2**31
            )
        return type(sampler) is SequentialSampler

    def __iter__(self) -> Iterator[Batch]:
        return (dealt.batch(0) for dealt in self.rounds(1))

    def rounds(self, ranks: int) -> Iterator[Round]:
        """Yield the rounds for so many ranks. A batch is made only when a rank asks for it."""
        self._start()
        indices, size = self._draw(), self._batcher.batch_size
        samples = len(indices) - len(indices) % size if self._batcher.drop_last else len(indices)
        for start in range(0, samples, size * ranks):
            # As int64, a batch has the fingerprint that its list of indices would.
            part = indices[start : min(start + size * ranks, samples)]
            dealt = (
                np.arange(part.start, part.stop) if type(part) is range else part.astype(np.int64)
            )

            def batch(number: int, dealt: Any = dealt, first: int = start // size) -> Batch:
                own = dealt[number * size : (number + 1) * size]
                full = max(len(own), self._pad_to or 0)
                listed = own.tolist()
                return Batch(listed, len(own), full, crc32(own), first + number, 0, listed)

            is_last = start + size * ranks >= samples
            count, repeats = -(-len(dealt) // size), bool(self._pad_to and len(dealt) % size)
            yield Round(batch, count, len(dealt), repeats, crc32(dealt.data), is_last)

    def _draw(self) -> Any:
        """Use up the very random numbers that RandomSampler would, for the very same order."""
        sampler: Any = self._batcher.sampler
        samples = len(sampler.data_source)
        if type(sampler) is SequentialSampler:
            return range(samples)
        generator = sampler.generator
        if generator is None:
            generator = torch.Generator().manual_seed(draw_seed())
        order = torch.randperm(
            samples, generator=generator, dtype=torch.int32, device=generator.device
        )
        if sampler.generator is not None:  # It draws a second order, and takes none of it.
            torch.randperm(samples, generator=generator, dtype=torch.int32, device=generator.device)
        return order.numpy(force=True)
