"""`split_last=True`: no sample is repeated, and the steps stay even."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import gatherlib
from gatherlib import plan_steps, prepare
from gatherlib.attribution import loops

from ranks import everyones, refused
from samples import Stream, collected, flat, gathered, numbers


@pytest.mark.ranks(1, 3, 5)
@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.slow
def test_each_sample_once_in_order_and_in_even_steps(kind, ranks):
    for samples, size in itertools.product(range(0, 34, 3), (2, 4)):
        loader = prepare(DataLoader(kind(range(samples)), size), split_last=True)
        steps = -(-samples // (size * ranks))
        if samples < steps * ranks:
            with refused("split_last=True cannot.*even_steps=False"):
                list(loader)
            continue
        own = [len(batch) for batch in loader if not loader.step.filler]
        assert len(own) == steps and all(1 <= rows <= size for rows in own)
        assert gathered(loader) == flat([collected(loader)]) == list(range(samples))
        total = torch.tensor(sum(flat(loader)))
        dist.all_reduce(total) if ranks > 1 else None
        assert total == sum(range(samples))
        assert (plan_steps(loader).batches_per_epoch, plan_steps(loader).fillers) == (steps, 0)


@pytest.mark.ranks(2)
def test_what_cannot_be_cut_is_refused_at_the_start():
    for original in (DataLoader(range(1_000_001)), DataLoader(Stream(range(9)))):
        with refused("one sample each"):
            next(iter(prepare(original, split_last=True)))
    packed = DataLoader(Stream(range(9)), 2, collate_fn=lambda ids: (torch.tensor(ids), 7))
    with refused("cannot be cut"):
        next(iter(prepare(packed, split_last=True)))
    with refused("does not go with"):
        numbers(4, 2, split_last=True, even_batches=True)
    assert gathered(numbers(4, 1, split_last=True)) == list(range(4))


@pytest.mark.ranks(2)
def test_a_filler_that_nothing_accounts_for_is_warned_of_once(caplog):
    loops._warn_once.cache_clear()
    loader = numbers(5, 2)
    gathered(loader), collected(loader), gatherlib.gather_for_metrics(torch.cat(list(loader)))
    [loader.step.filler for _ in loader], list(numbers(5, 2, split_last=True))
    loops.LOOPS.warn_of_fillers()  # As at exit
    assert not caplog.text
    list(loader), list(loader), list(loader)
    assert everyones(caplog.text.count("split_last=True")) == [1, 0]
