"""Differently seeded ranks draw the order of one process, and keep their own random numbers."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from gatherlib import prepare

from loaders import SHUFFLED
from ranks import everyones, rank, seed_all
from samples import flat, gathered


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", SHUFFLED)
def test_each_pass_has_the_order_of_one_process_with_rank_zeros_seed(name):
    loader = prepare(SHUFFLED[name](rank()))
    _ = loader.remainder  # Looking ahead must not use up a draw.
    got = [gathered(loader) for _ in range(3)]
    seed_all(0)
    alone = SHUFFLED[name](0)
    assert got == [flat(alone) for _ in range(3)]
    assert got[0] != got[1] != got[2]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["shuffle", "numpy", "lazy", "stream"])
def test_ranks_seeded_alike_stay_alike_and_others_stay_apart(name):
    seed_all([0, 0, 1][rank()])
    list(prepare(SHUFFLED[name](0)))
    first, second, third = everyones(draws())
    seed_all(0)
    list(SHUFFLED[name](0))
    assert first == second == draws()
    seed_all(1)
    assert third[1:] == draws()[1:]
    assert third[0] != first[0]


@pytest.mark.ranks(2)
def test_draws_in_the_loop_are_the_users_own():
    got = [draws() for _ in prepare(DataLoader(range(8), 2))]
    seed_all(rank())
    assert got == [draws() for _ in DataLoader(range(4), 2)]


@pytest.mark.ranks(2)
def test_workers_of_different_ranks_and_passes_augment_differently():
    class Noise(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(())

    loader = prepare(DataLoader(Noise(), shuffle=True, num_workers=1))
    assert len({*gathered(loader), *gathered(loader)}) == 8


@pytest.mark.ranks(2)
def test_a_sampler_that_shuffles_in_set_epoch():
    class Reshuffled(list):
        def set_epoch(self, epoch):
            np.random.shuffle(self)

    loader = prepare(DataLoader(range(9), 2, sampler=Reshuffled(range(9))))
    loader.set_epoch(1)
    assert gathered(loader) == np.random.RandomState(0).permutation(9).tolist()
