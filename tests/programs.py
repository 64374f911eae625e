"""Seeded random programs, each checked against the plain loader."""

import collections
import random
from itertools import chain, islice, pairwise

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from gatherlib import Collector, GatherError, Mean, Rows, gather_for_metrics, prepare
from gatherlib.attribution.loops import LOOPS

from ranks import rank, seed_all
from samples import SHUFFLES, Drawn, Stream, assert_same, collected, flat, gathered, numbers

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


# Loops. Each returns what it has gathered, and what one process gives for that, from `rounds`.
def at_every_step(loader, rounds):
    return gathered(loader), flat(flat(rounds))


def after_the_loop(loader, rounds):
    return gather_for_metrics(flat(loader)), flat(flat(rounds))


def through_a_collector(loader, rounds):
    return flat([collected(loader)]), flat(flat(rounds))


def with_a_log_now_and_then(loader, rounds):
    got = []
    for number, batch in enumerate(loader):
        got += gather_for_metrics(batch).tolist()
        got += gather_for_metrics(batch.sum()).tolist() if number % 3 == 0 else []
    sums = [[int(b.sum()) for b in r] * (number % 3 == 0) for number, r in enumerate(rounds)]
    return got, flat(flat(r) + s for r, s in zip(rounds, sums, strict=True))


def around_an_evaluation(loader, rounds):
    inner, got = numbers(5, 2), []
    for batch in loader:
        assert gathered(inner) == list(range(5))
        got += gather_for_metrics(batch).tolist()
    return got, flat(flat(rounds))


def ahead_with_steps(loader, rounds):
    pairs = [(batch, loader.step) for batch in loader]
    return flat(gather_for_metrics(b, step=step) for b, step in pairs), flat(flat(rounds))


def one_ahead(loader, rounds):
    return gathered(b for b, _ in pairwise(chain(loader, [None]))), flat(flat(rounds))


def ahead_at_odd_steps(loader, rounds):
    batches = islice(pairwise(chain(loader, [None])), 1, None, 2)
    return gathered(b for b, _ in batches), flat(flat(rounds[1::2]))


def sums_of_chunks(loader, rounds):
    batches, got = iter(loader), []
    while chunk := list(islice(batches, 2)):
        got += gathered(chunk, torch.sum)
    return got, [int(batch.sum()) for batch in flat(rounds)]


def a_buffer_beside_a_loss(loader, rounds):
    kept, got = [], []
    for batch in loader:
        gather_for_metrics(batch.sum())
        kept.append(batch)
        if len(kept) == 2 or loader.step.last:
            got, kept = got + gather_for_metrics(torch.cat(kept)).tolist(), []
    return got, flat(flat(rounds))


def a_total_at_the_end(loader, rounds):
    total, got = 0, []
    for batch in loader:
        gather_for_metrics(batch.sum().item())
        total += batch.sum().item() * (not loader.step.filler)
        got = gather_for_metrics(total) if loader.step.last else got
    return sum(got), sum(flat(flat(rounds)))


VALID_LOOPS = [
    *(at_every_step, after_the_loop, through_a_collector),
    *(with_a_log_now_and_then, around_an_evaluation, ahead_with_steps),
]
DOUBTFUL_LOOPS = [
    one_ahead,
    ahead_at_odd_steps,
    sums_of_chunks,
    a_buffer_beside_a_loss,
    a_total_at_the_end,
]
COLLATES = [
    None,
    lambda ids: torch.tensor([i for i in ids if i is not None], dtype=torch.int64),
    lambda ids: (
        torch.tensor(ids) + 100 * torch.randint(9, (len(ids),)) + 1000 * random.randrange(9)
    ),
]
DISAGREEMENTS = [lambda ids: ids[::-1], lambda ids: ids[:-1], lambda ids: ids[1:] + ids[:1]]


def check_any_loop(seed, ranks, alone):
    """Returns whether it was refused. `alone` is a group of one, whose batches are the oracle."""
    LOOPS._recent.clear()  # A pass that an earlier seed left unused would have a claim on the data.
    dice = random.Random(seed)
    ids, size, collate = (
        list(range(dice.randrange(2, 40))),
        dice.randint(1, 4),
        dice.choice(COLLATES),
    )
    kind, loop = dice.choice([list, Stream]), dice.choice(VALID_LOOPS + DOUBTFUL_LOOPS)
    if collate is COLLATES[1]:
        ids = [i if i % 5 else None for i in ids]
    shuffle = kind is list and dice.random() < 0.5
    change = dice.choice(DISAGREEMENTS) if dice.random() < 0.2 else None
    culprit = dice.randrange(1, ranks)
    own = change(ids) if change and rank() == culprit else ids

    def prepared(items, group):
        seed_all(seed + 1000 * rank() * (group is None))
        return prepare(
            DataLoader(kind(items), size, shuffle or None, collate_fn=collate), group=group
        )

    batches = [gather_for_metrics(batch) for batch in prepared(ids, alone)]
    rounds = [batches[start : start + ranks] for start in range(0, len(batches), ranks)]
    try:
        got, want = loop(prepared(own, None), rounds)
    except GatherError:
        assert change or loop in DOUBTFUL_LOOPS, "a valid program was refused"
        return True
    assert got == want, loop.__name__
    return False
