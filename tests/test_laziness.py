"""A pass does no more work ahead of the loop, or for other ranks, than it needs to be exact."""

import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from gatherlib import gather_for_metrics, prepare
from gatherlib.loading.sources import fingerprint, numpy_state

from ranks import everyones, rank, refused, run_on_ranks, seed_all
from samples import Drawn, Stream, collected, flat, gathered

pytestmark = pytest.mark.slow


class Counted:
    def __init__(self, batches, seconds=0):
        self.batches, self.seconds, self.drawn = batches, seconds, 0

    def __len__(self):
        return self.batches

    def __iter__(self):
        for index in range(self.batches):
            self.drawn = index
            if self.seconds:
                time.sleep(self.seconds)
            yield [index]


@pytest.mark.ranks(1, 3)
def test_the_start_of_a_pass_does_not_draw_it_whole(ranks):
    sampler = Counted(10_001)
    loader = prepare(DataLoader(range(10_001), batch_sampler=sampler))
    for _ in loader:
        assert sampler.drawn < 1000
        assert loader.remainder == (10_001 % ranks or ranks)
        break
    assert collected(loader).tolist() == list(range(10_001))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("all_are_slow", [False, True])
def test_slow_samplers_are_drawn_equally_far(all_are_slow):
    sampler = Counted(31, seconds=0.01 * (all_are_slow or rank()))
    loader = prepare(DataLoader(range(31), batch_sampler=sampler))
    next(iter(loader))
    assert everyones(sampler.drawn) == [4 if all_are_slow else 30] * 2
    assert gathered(loader) == list(range(31))


@pytest.mark.ranks(2)
def test_orders_that_differ_only_late_are_refused_by_the_gather():
    order = [*range(2000), *[2000, 2001][:: 1 - 2 * rank()]]
    with refused("different batches"):
        collected(prepare(DataLoader(range(2002), sampler=order)))


@pytest.mark.parametrize("every", [1, 1500])
def test_a_sampler_that_draws_as_it_goes_gives_the_same_on_any_ranks(every):
    def indices():
        for start in range(0, 3000, every):
            yield from random.sample(range(3000), every) if start or every > 1 else [0]

    def job(is_prepared):
        loader = DataLoader(range(3000), sampler=Drawn(indices))
        if not is_prepared:
            return flat(loader), flat(loader)
        loader = prepare(loader)
        quiet = collected(loader).tolist(), collected(loader).tolist()
        seed_all(rank())
        assert collected(loader, lambda batch: batch + int(random.random())).tolist() == quiet[0]
        return quiet

    want = run_on_ranks(1, lambda: job(False))[0]
    assert run_on_ranks(1, lambda: job(True))[0] == run_on_ranks(2, lambda: job(True))[1] == want


@pytest.mark.ranks(3)
def test_a_rank_collates_only_the_first_batch_of_a_stream_and_its_own():
    seen = []
    loader = DataLoader(Stream(range(20)), 2, collate_fn=lambda x: seen.append(x[0] // 2) or x)
    assert gathered(prepare(loader)) == list(range(20))
    assert seen == [[0, 3, 6, 9], [0, 1, 4, 7, 9], [0, 2, 5, 8, 9]][rank()]


@pytest.mark.parametrize("kind", ["always", "some batches", "own generator", "nested"])
def test_a_streams_random_collate_gives_the_same_on_any_ranks(kind):
    def job():
        own = np.random.default_rng(0)
        held = SimpleNamespace(parts=[SimpleNamespace(rng=random.Random(0))])
        collate = {
            "always": lambda x: [random.random()],
            "some batches": lambda x: [random.random() if x[0] > 4 else 0],
            "own generator": lambda x: [own.random()],
            "nested": lambda x: [held.parts[0].rng.random()],
        }[kind]
        loader = prepare(DataLoader(Stream(range(20)), 2, collate_fn=collate))
        return flat(gather_for_metrics(batch) for batch in loader)

    want = run_on_ranks(1, job)[0]
    assert run_on_ranks(3, job)[2] == want and len(set(want)) >= 8


@pytest.mark.ranks(1)
def test_persistent_workers_checksum_a_stream_for_a_later_folder(tmp_path):
    def loader(start):
        stream = Stream(range(start, start + 4))
        prepared = prepare(DataLoader(stream, 2, num_workers=1, persistent_workers=True))
        list(prepared)
        return prepared

    for _ in range(2):
        assert collected(loader(0), folder=tmp_path, resume="a").tolist() == [0, 1, 2, 3]
    with refused("other samples"):
        collected(loader(9), folder=tmp_path, resume="a")


def test_the_quick_checksum_sees_every_field_but_not_the_order_of_keys():
    def sample(i=0, text="a", ids=(1, 2), x=0.0, pair=0):
        return {"i": i, "text": text, "ids": [*ids] * 9, "x": torch.tensor(x), "in": {"p": (pair,)}}

    changes = [{}, {"i": 1}, {"text": "b"}, {"ids": (1, 3)}, {"ids": (1,)}, {"x": 1.0}, {"pair": 1}]
    batches = [[sample(), sample(**change)] for change in changes]
    batches += [batches[1][::-1], [sample(), {"other": 1}], [sample(), {"other": 2}]]
    marks = list(map(fingerprint.of_samples, batches))
    assert len(set(marks)) == len(batches)
    assert fingerprint.of_samples([dict(reversed(x.items())) for x in batches[1]]) == marks[1]


def test_numpys_state_is_reused_only_while_it_is_unchanged():
    draws = [np.random.rand, np.random.randn, lambda: np.random.seed(1), lambda: None]
    for draw in random.Random(0).choices(draws, k=200):
        draw()
        want = numpy_state.without_arrays(np.random.get_state(legacy=False))
        assert numpy_state.get_global() == want
