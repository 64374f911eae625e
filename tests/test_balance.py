"""Ranks that take the next batch when they are free."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

import gatherlib
from gatherlib import Mean, gather_for_metrics, prepare

from loaders import LOADERS
from ranks import everyones, rank, refused, seed_all
from samples import collected, flat, gathered, numbers


@pytest.mark.ranks(1, 3)
@pytest.mark.slow
def test_every_loader_gives_the_rows_of_one_process():
    for name, make in (LOADERS | {"shuffled": lambda: DataLoader(range(30), 2, True)}).items():
        seed_all(rank())
        got = flat([collected(prepare(make(), balance=True))])
        seed_all(0)
        assert got == flat(make()), name


@pytest.mark.ranks(3)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_slow_rank_takes_fewer_batches(workers):
    loader = prepare(DataLoader(range(60), 2, num_workers=workers), balance=True)
    mean, seen = Mean(loader), []
    for batch in loader:
        time.sleep(1 if rank() == 0 else 0.005)
        mean.add(batch.sum(), len(batch))
        seen += batch.tolist()
    assert mean.compute() == 29.5
    assert gather_for_metrics(torch.tensor(seen)).tolist() == list(range(60))
    assert everyones(len(seen))[0] < 20


@pytest.mark.ranks(2)
def test_gathers_at_each_step_are_refused():
    def slow(batch):
        time.sleep(0.01)
        return batch

    with refused("balance=True.*Collector"):
        gathered(numbers(50, 1, balance=True), slow)


@pytest.mark.ranks(2)
def test_it_leaves_nothing_in_the_store_and_needs_all_the_data():
    store = gatherlib.init().store()
    everyones("joined")
    before = store.num_keys()
    collected(numbers(9, 2, balance=True))
    assert store.num_keys() == before
    with refused("sharded=True"):
        numbers(3, 1, balance=True, sharded=True)
