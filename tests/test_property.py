"""Seeded random loaders and payloads on 1 to 8 ranks."""

import pytest

from programs import check


@pytest.mark.ranks(*range(1, 9))
def test_any_number_of_ranks_gives_what_one_process_gives(ranks):
    for seed in range(100 * ranks, 100 * ranks + 40):
        try:
            check(seed, ranks)
        except Exception as error:
            raise AssertionError(f"with seed {seed}") from error
