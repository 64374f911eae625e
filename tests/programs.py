"""Seeded random programs, each checked against the plain loader."""

import collections
import random

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from gatherlib import Collector, Mean, Rows, gather_for_metrics, prepare

from ranks import rank, seed_all
from samples import SHUFFLES, Drawn, Stream, assert_same

Pair = collections.namedtuple("Pair", "left right")
PAD = -1


def draw_loader(dice, ranks, own):
    size = dice.choice([0, 1, 2, *(dice.randrange(60) for _ in range(6))])
    batch_size, drop_last = dice.randint(1, 6), dice.random() < 0.3
    shuffle = SHUFFLES[dice.choice(list(SHUFFLES))]
    sampler = dice.choice(
        [
            range(size),
            dice.sample(range(size), size // 2),
            dice.choices(range(size), k=size),
            RandomSampler(range(size)) if size else [],
            Drawn(lambda: shuffle(size)),
            DistributedSampler(range(size), ranks, own, seed=dice.randrange(9)),
        ]
    )
    data, batches = torch.arange(size), BatchSampler(sampler, batch_size, drop_last)
    cuts = [0, *sorted(dice.sample(range(1, size), size // 3)), size] if size > 1 else []
    return dice.choice(
        [
            DataLoader(data, batch_size, sampler=sampler, drop_last=drop_last),
            DataLoader(data, batch_sampler=batches),
            DataLoader(data, batch_size=None, sampler=batches),
            DataLoader(data, batch_sampler=list(map(range, cuts, cuts[1:]))),
            DataLoader(Stream(range(size)), batch_size, drop_last=drop_last),
        ]
    )


# Each field is a function of a batch. Of several batches, it should give the joined result.
def per_sample(function):
    return lambda batches, many: function(torch.cat(batches))


def ragged(ids):
    rows = [torch.full((i % 5 + 1,), i) for i in ids.tolist()]
    return pad_sequence(rows, batch_first=True, padding_value=PAD)


def boxes(batches, many):
    items = [torch.full((i % 3, 4), i) for i in torch.cat(batches).tolist()]
    return items if many else Rows(items)


def batch_sum(batches, many):
    sums = torch.stack([batch.sum() for batch in batches])
    return sums if many else sums[0]


PER_SAMPLE = [
    per_sample(lambda ids: ids),
    per_sample(lambda ids: (ids[:, None] * torch.ones(3)).bfloat16()),
    per_sample(lambda ids: ids.numpy().astype(np.int16)),
    per_sample(lambda ids: ids[:, None].expand(-1, 1500)),
    per_sample(lambda ids: ["é" * i for i in ids.tolist()]),
    per_sample(lambda ids: [{"id": i} if i % 2 else None for i in ids.tolist()]),
    per_sample(lambda ids: [ids, ids > 3]),
    per_sample(lambda ids: None),
    per_sample(ragged),
    boxes,
]
PER_BATCH = [per_sample(lambda ids: ids.repeat_interleave(ids % 3)), batch_sum]


def draw_payload(dice, fields, depth=0):
    if depth == 3 or dice.random() < 0.2 + 0.2 * depth:
        return dice.choice(fields)
    left, right = (draw_payload(dice, fields, depth + 1) for _ in range(2))
    build = dice.choice([Pair, lambda a, b: (a, b), lambda a, b: {"a": a, 7: b}])
    return lambda batches, many: build(left(batches, many), right(batches, many))


def check(seed, ranks):
    seed_all(seed)
    batches = list(draw_loader(random.Random(seed), 1, 0))
    seed_all(seed + 1000 * rank())
    dice = random.Random(seed)
    original = draw_loader(dice, ranks, rank())
    even_batches, even_steps = dice.random() < 0.3, dice.random() < 0.8
    loader = prepare(original, even_batches=even_batches, even_steps=even_steps)
    payload = draw_payload(dice, PER_SAMPLE + PER_BATCH * (not loader.even_batches))

    results, mean, ids = Collector(loader, pad_value=PAD), Mean(loader), []
    for number, batch in enumerate(loader):
        data = payload([batch], False)
        results.add(data)
        mean.add(batch, torch.ones_like(batch))
        ids += batch.tolist()
        if even_steps:
            want = payload(batches[number * ranks :][:ranks], True)
            assert_same(gather_for_metrics(data, pad_value=PAD), want)
    want_ids = [i for batch in batches for i in batch.tolist()]
    assert gather_for_metrics(ids) == want_ids
    assert_same(results.gather(), payload(batches, True) if batches else [])
    if batches:
        assert mean.compute() == sum(want_ids) / len(want_ids)
