"""Differently seeded ranks draw the order of one process, and keep their own random numbers."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from gatherlib import Collector, prepare

from loaders import SHUFFLED, ShuffledStream
from ranks import everyones, rank, run_on_ranks, seed_all
from samples import Mapped, flat, gathered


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


def noise(_):
    return torch.tensor(draws(), dtype=torch.float64)


def noisy_passes(in_collate=False, **options):
    seed_all(0 if rank() % 2 == 0 else 7)
    collate = (lambda rows: torch.stack(list(map(noise, rows)))) if in_collate else None
    dataset = range(7) if in_collate else Mapped(range(7), noise)
    loader = prepare(DataLoader(dataset, 2, shuffle=True, collate_fn=collate, **options))
    return [flat(gathered(loader)) for _ in range(2)]


@pytest.mark.parametrize("in_collate", [False, True])
def test_a_batchs_noise_is_the_same_on_any_ranks_and_workers_and_new_in_each_pass(in_collate):
    want = run_on_ranks(1, lambda: noisy_passes(in_collate))[0]
    assert len(set(flat(want))) == 2 * 7 * 3
    for ranks, workers in [(3, 0), (1, 2), (2, 1)]:
        got = run_on_ranks(ranks, lambda: noisy_passes(in_collate, num_workers=workers))  # noqa: B023
        assert list(got.values()) == [want] * ranks
    kept = run_on_ranks(2, lambda: noisy_passes(in_collate, num_workers=1, persistent_workers=True))
    assert kept[0][0] == want[0] and len(set(flat(kept[0]))) == 2 * 7 * 3


@pytest.mark.ranks(1, 2)
def test_a_batchs_noise_leaves_the_users_draws_alone():
    np.random.standard_normal()  # NumPy keeps the second of each pair for later.
    got = [
        (draws(), np.random.standard_normal())
        for _ in prepare(DataLoader(Mapped(range(8), noise), 2))
    ]
    seed_all(rank())
    np.random.standard_normal()
    assert got == [(draws(), np.random.standard_normal()) for _ in DataLoader(range(len(got)))]


def test_a_batchs_noise_is_the_same_after_a_resume(tmp_path):
    def job(folder, stop, seed):
        seed_all(seed)
        loader = prepare(DataLoader(Mapped(range(9), noise), 2))
        results = Collector(loader, folder=tmp_path / folder, resume="a")
        for batch in itertools.islice(loader, stop):
            results.add(batch)
        return results.gather(partial=True).tolist()

    run_on_ranks(2, lambda: job("twice", 1, 0))
    assert run_on_ranks(3, lambda: job("twice", None, 5))[0] == job("once", None, 0)


def test_a_streams_noise_does_not_depend_on_the_loops_draws():
    def job():
        seed_all(0)
        loader = prepare(DataLoader(ShuffledStream(), 2))
        return gathered(loader, lambda batch: draws() and batch)

    assert run_on_ranks(1, job)[0] == run_on_ranks(3, job)[0]


@pytest.mark.ranks(2)
def test_a_sampler_that_shuffles_in_set_epoch():
    class Reshuffled(list):
        def set_epoch(self, epoch):
            np.random.shuffle(self)

    loader = prepare(DataLoader(range(9), 2, sampler=Reshuffled(range(9))))
    loader.set_epoch(1)
    assert gathered(loader) == np.random.RandomState(0).permutation(9).tolist()
