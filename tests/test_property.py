"""Seeded random loaders and payloads on 1 to 8 ranks."""

import os

import pytest
import torch.distributed as dist

from programs import check, check_any_loop
from ranks import rank

pytestmark = pytest.mark.slow


@pytest.mark.ranks(*range(1, 9))
def test_any_number_of_ranks_gives_what_one_process_gives(ranks):
    for seed in range(100 * ranks, 100 * ranks + 40):
        try:
            check(seed, ranks)
        except Exception as error:
            raise AssertionError(f"with seed {seed}") from error


@pytest.mark.ranks(2, 3, 4)
def test_any_loop_is_exact_or_refused_and_valid_ones_are_not_refused(ranks):
    alone = [dist.new_group([own]) for own in range(ranks)][rank()]
    refusals = 0
    for seed in range(1000 * ranks, 1000 * ranks + int(os.environ.get("GATHERLIB_SEEDS", 120))):
        try:
            refusals += check_any_loop(seed, ranks, alone)
        except Exception as error:
            raise AssertionError(f"with seed {seed}") from error
    assert refusals > 10
