"""Data sets, samplers and comparisons that several test files share."""

import dataclasses
import random
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info

import gatherlib


class Stream(IterableDataset):
    """Items, split among the loader's workers."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.items[worker.id :: worker.num_workers] if worker else self.items)


class SizedStream(Stream):
    def __len__(self):
        return len(self.items)


class Mapped:
    """A map-style data set that applies a function to each item as it is loaded."""

    def __init__(self, items, function):
        self.items, self.function = items, function

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.function(self.items[index])


class Growing(Sampler):
    """Five samples in epoch 0, and one more in each later epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 5 + self.epoch

    def __iter__(self):
        return iter(range(len(self)))


class Drawn:
    """A sampler with no length, which yields what `draw` returns."""

    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(self.draw())


SHUFFLES = {
    "torch": lambda n: torch.randperm(n).tolist(),
    "numpy": lambda n: np.random.permutation(n),
    "random": lambda n: random.sample(range(n), n),
    "lazy": lambda n: (random.randrange(n) for _ in range(n)),
}


def numbers(samples, batch_size, **options):
    return gatherlib.prepare(DataLoader(range(samples), batch_size=batch_size), **options)


def flat(batches):
    return [
        row for batch in batches for row in (batch.tolist() if hasattr(batch, "tolist") else batch)
    ]


def gathered(loader, payload=lambda batch: batch, **options):
    """The rows of a pass, gathered at every step."""
    return flat(gatherlib.gather_for_metrics(payload(batch), **options) for batch in loader)


def collected(loader, payload=lambda batch: batch, **options):
    results = gatherlib.Collector(loader, **options)
    for batch in loader:
        results.add(payload(batch))
    return results.gather()


def plain(value):
    """A form of `value` that `==` compares exactly, types and dtypes included."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return (str(value.dtype), tuple(value.shape), value.tolist())
    if isinstance(value, Mapping):
        return (type(value), {key: plain(item) for key, item in value.items()})
    if dataclasses.is_dataclass(value):
        return (type(value), plain(vars(value)))
    if isinstance(value, (list, tuple)):
        return (type(value), [plain(item) for item in value])
    return value


def assert_same(got, want):
    assert plain(got) == plain(want), f"\n got: {got}\nwant: {want}"


def corpus(rows):
    """Texts of very different lengths, the same in every version of Python."""
    words = [
        "the",
        "of",
        "gather",
        "rank",
        "épée",
        "3.14",
        "batch,",
        'exact"',
        "token;",
        "sequence",
        "数据",
        "and",
        "a",
        "to",
        "in",
    ]
    return [
        " ".join(
            words[(row * 7 + i * i) % len(words)] for i in range(1 + row**3 % 97 * (1 + row % 3))
        )
        for row in range(rows)
    ]


class Echo(torch.nn.Module):
    """The loss of a sample is its id."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x, labels):
        return {"loss": x.float().mean() + 0 * self.weight, "logits": x[:, None].float()}
