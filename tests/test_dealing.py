"""The parts that need no ranks."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatherlib.errors import by_rank, name_ranks
from gatherlib.passes.turns import Batch, deal, steps_for

batch_sizes = st.lists(st.integers(0, 5), max_size=30)


def dealt(sizes, ranks):
    batches = [Batch(place, rows, rows, place) for place, rows in enumerate(sizes)]
    return [list(deal(batches, rank, ranks)) for rank in range(ranks)]


@given(batch_sizes, st.integers(1, 9))
def test_real_turns_are_the_batches_in_order(sizes, ranks):
    rounds = list(zip(*dealt(sizes, ranks), strict=True))
    real = [turn.batch.content for turns in rounds for turn in turns if not turn.filler]
    assert real == list(range(len(sizes)))
    for number, turns in enumerate(rounds):
        assert {(turn.number, turn.last) for turn in turns} == {(number, turns is rounds[-1])}
        assert {turn.round_rows for turn in turns} == {sum(sizes[number * ranks :][:ranks])}
        assert len({turn.pass_fingerprint for turn in turns}) == 1


@given(batch_sizes, st.integers(1, 9))
def test_step_counts_match_the_deal(sizes, ranks):
    for rank, turns in enumerate(dealt(sizes, ranks)):
        assert steps_for(len(sizes), rank, ranks, True) == len(turns)
        assert steps_for(len(sizes), rank, ranks, False) == sum(not turn.filler for turn in turns)


@given(batch_sizes.filter(len), st.integers(1, 9))
def test_a_longer_pass_shows_before_the_shorter_one_ends(sizes, ranks):
    short, long = dealt(sizes, ranks)[0], dealt([*sizes, 1], ranks)[0]
    assert short[-1].pass_fingerprint != long[len(short) - 1].pass_fingerprint


def test_messages_stay_short_for_many_ranks():
    assert name_ranks(range(1024)) == "ranks 0-1023"
    assert name_ranks(range(0, 1024, 2)).endswith("14, ... (512 in all)")
    assert by_rank((rank, str(rank)) for rank in range(1024)).endswith("\n  and 1016 more")


@pytest.mark.slow
def test_fingerprints_are_equal_in_every_process():
    script = (
        "import types, numpy, torch; from gatherlib.loading.sources.fingerprint import of_value;"
        "print(of_value([{'a', 'b', 'c'}, {'x': torch.ones(2)}, numpy.array(['s'], object),"
        "types.SimpleNamespace(text='t', tags={'p', 'q'}), object(), len]))"
    )
    outputs = {
        subprocess.check_output([sys.executable, "-c", script], env={"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(outputs) == 1
