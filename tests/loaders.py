"""Loaders of every kind, for the tests that go through them all."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, WeightedRandomSampler

from samples import SHUFFLES, Drawn, SizedStream, Stream


class Packed(Stream):
    """It claims the rows that it had before packing."""

    def __len__(self):
        return 4 * len(self.items)


class Passing(IterableDataset):
    def __init__(self, iterator):
        self.iterator = iterator

    def __iter__(self):
        yield from self.iterator


class Rewinding(IterableDataset):
    """Its own iterator, which starts again at each `iter`, as litdata's and lhotse's do."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        self.unread, self.starts = iter(self.items), getattr(self, "starts", 0) + 1
        assert self.starts < 100, "It is started again and again."
        return self

    def __next__(self):
        return next(self.unread)


class SizedRewinding(Rewinding):
    def __len__(self):
        return len(self.items)


class NextOnly(Stream):
    """Its iterator has no `__iter__`, which a DataLoader does not need."""

    def __iter__(self):
        unread = iter(self.items)
        return type("Reader", (), {"__next__": lambda _: next(unread)})()


def refilled_batches():
    batch = []
    for index in range(7):
        batch[:] = [index, index]
        yield batch


def refilling(buffer):
    for start in range(0, 14, 2):
        buffer[:] = (
            torch.arange(start, start + 2) if torch.is_tensor(buffer) else [start, start + 1]
        )
        yield buffer


class Refilling(Stream):
    def __iter__(self):
        return refilling(torch.zeros(2))


class EveryOther(DataLoader):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 0, None, 2)


LOADERS = {
    "remainder": lambda: DataLoader(range(11), batch_size=4),
    "empty": lambda: DataLoader(range(0), batch_size=4),
    "one sample": lambda: DataLoader(range(1), batch_size=4),
    "subset": lambda: DataLoader(range(100), batch_size=4, sampler=range(0, 30, 3)),
    "no length": lambda: DataLoader(range(9), batch_size=2, sampler=Drawn(lambda: range(9))),
    "no batch size": lambda: DataLoader(range(6), batch_sampler=[[0, 1, 2], [3], [4, 5]]),
    "refilled list": lambda: DataLoader(range(7), batch_sampler=Drawn(refilled_batches)),
    "refilled array": lambda: DataLoader(
        range(14), batch_sampler=Drawn(lambda: refilling(np.zeros(2, int)))
    ),
    "refilled batch": lambda: DataLoader(Refilling(None), batch_size=None),
    "drop_last": lambda: DataLoader(range(11), batch_size=2, drop_last=True),
    "inner drop_last": lambda: DataLoader(
        range(99), batch_sampler=BatchSampler(range(10), 4, True)
    ),
    "batch sampler as sampler": lambda: DataLoader(
        torch.arange(11), batch_size=None, sampler=BatchSampler(range(11), 3, False)
    ),
    "ready batches": lambda: DataLoader(torch.arange(11).split(3), batch_size=None),
    "repeats": lambda: DataLoader(range(4), batch_size=2, sampler=[0, 0, 1, 3, 0]),
    "text keys": lambda: DataLoader({"a": 1, "b": 2, "c": 3}, batch_size=2, sampler="cabbc"),
    "workers": lambda: DataLoader(range(27), batch_size=2, num_workers=2),
    "persistent": lambda: DataLoader(
        range(9), batch_size=2, num_workers=1, persistent_workers=True
    ),
    "stream": lambda: DataLoader(Stream(range(13)), batch_size=4),
    "empty stream": lambda: DataLoader(Stream([]), batch_size=4),
    "sized stream": lambda: DataLoader(SizedStream(range(13)), batch_size=2, drop_last=True),
    "stream of strings": lambda: DataLoader(Stream("abcdefghi"), batch_size=2),
    "stream with workers": lambda: DataLoader(Stream(range(15)), batch_size=3, num_workers=2),
    "stream of batches": lambda: DataLoader(Stream(torch.arange(11).split(3)), batch_size=None),
    "rewinding stream": lambda: DataLoader(Rewinding(range(7)), batch_size=2),
    "rewinding sampler": lambda: DataLoader(
        range(5), batch_sampler=SizedRewinding([[0, 1], [2, 3], [4]])
    ),
    "iterator without __iter__": lambda: DataLoader(NextOnly(range(7)), batch_size=2),
    "own __iter__": lambda: EveryOther(range(19), batch_size=2),
    "list of batches": lambda: list(torch.arange(11).split(3)),
}


class ShuffledStream(IterableDataset):
    def __iter__(self):
        items = list(range(11))
        while items:
            yield items.pop(random.randrange(len(items)))


class OwnGenerators:
    def __init__(self, seed):
        self.new, self.old = np.random.default_rng(seed), np.random.RandomState(seed)
        self.python = random.Random(seed)

    def __iter__(self):
        return iter(self.python.sample(list(self.old.permutation(self.new.permutation(11))), 11))


class Buckets:
    """Batches of random sizes, which have to be drawn to be counted."""

    def __iter__(self):
        return (batch.tolist() for batch in torch.randperm(11).split(random.randint(1, 4)))

    def __len__(self):
        return sum(1 for _ in self)


def eager_batches():
    return [batch.tolist() for batch in torch.randperm(11).split(2)]


SHUFFLED = {
    **{
        name: lambda seed, draw=draw: DataLoader(range(11), 2, sampler=Drawn(lambda: draw(11)))
        for name, draw in SHUFFLES.items()
    },
    "shuffle": lambda seed: DataLoader(range(11), 2, shuffle=True),
    "generator": lambda seed: DataLoader(
        range(11), 2, shuffle=True, generator=torch.Generator().manual_seed(seed)
    ),
    "weighted": lambda seed: DataLoader(range(11), 2, sampler=WeightedRandomSampler([1] * 11, 15)),
    "own generators": lambda seed: DataLoader(range(11), 2, sampler=OwnGenerators(seed)),
    "buckets": lambda seed: DataLoader(range(11), batch_sampler=Buckets()),
    "eager": lambda seed: DataLoader(range(11), batch_sampler=Drawn(eager_batches)),
    "eager, workers": lambda seed: DataLoader(
        range(11), batch_sampler=Drawn(eager_batches), num_workers=1
    ),
    "persistent": lambda seed: DataLoader(
        range(11), 2, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "stream": lambda seed: DataLoader(ShuffledStream(), 2),
    "stream, workers": lambda seed: DataLoader(ShuffledStream(), 2, num_workers=2),
}
