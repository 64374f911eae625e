"""The rule that says whose data a gather holds, as the rank with the filler applies it.

There are no processes: the other rank of this group sends whatever this one sends.
"""

import itertools

import pytest
import torch

import gatherlib
from gatherlib import gather_for_metrics
from gatherlib.attribution.loops import LOOPS, LoaderLog
from gatherlib.loading.reader import LoopIterator, PassReader
from gatherlib.passes.record import Pass
from gatherlib.passes.turns import Batch, deal

from ranks import refused

PADDED, FULL = 11, 12  # Batches, which make six rounds on two ranks
LOSS = torch.tensor(0.5)


class Echo(gatherlib.Group):
    backend = "echo"

    def all_gather(self, frame, timeout):
        return frame * self.size

    def transfer(self, sends, receives, timeout):
        raise AssertionError("small data travels in the frame")


GROUP = Echo(1, 2)


class Loader:
    """Rank 1's share of so many batches."""

    def __init__(self, batches, size=2):
        self.log = LoaderLog()
        self.batches = [Batch(torch.arange(size), size, size, 0, place) for place in range(batches)]

    @property
    def step(self):
        return self.log.latest_loop.step

    def __iter__(self):
        record = Pass("a pass", self.log.id, GROUP)
        turns = ((turn, turn.batch.content) for turn in deal(self.batches, 1, 2))
        return LoopIterator(
            self.log, lambda: (record.name, record, PassReader(record, turns, None, None))
        )


@pytest.fixture(autouse=True)
def no_earlier_loops(monkeypatch):
    monkeypatch.setattr(LOOPS, "_recent", [])


def is_kept(data):
    return gather_for_metrics(data) is not None


def every_step(loader):
    for batch in loader:
        yield {"x": batch, "loss": LOSS}


def several_gathers_in_a_step(loader):
    for batch in loader:
        yield from (batch, batch, LOSS, batch.repeat(3), LOSS, ["a", "b"])


def a_scalar_every_third_step(loader):
    for number, _ in enumerate(loader, 1):
        yield from [LOSS, LOSS.view(1)] * (number % 3 == 0)


def a_logged_scalar_before_a_loss(loader):
    for number, _ in enumerate(loader, 1):
        yield from [LOSS] * (1 + (number % 3 == 0))


def rows_at_some_steps_with_the_first(loader):
    yield from itertools.islice(loader, 0, None, 5)


def a_key_that_comes_and_goes(loader):
    for number, batch in enumerate(loader):
        yield {"x": batch} | ({} if number % 2 else {"loss": LOSS})


def detections_that_are_sometimes_none(loader):
    for number, _ in enumerate(loader):
        yield torch.ones(7, dtype=torch.int64) if number % 2 else torch.tensor([])


def text_of_any_width(loader):
    for number, batch in enumerate(loader):
        yield batch.repeat(3).numpy().astype(f"U{number + 1}")


@pytest.mark.parametrize(
    "loop",
    [
        every_step,
        several_gathers_in_a_step,
        a_scalar_every_third_step,
        a_logged_scalar_before_a_loss,
        rows_at_some_steps_with_the_first,
        a_key_that_comes_and_goes,
        detections_that_are_sometimes_none,
        text_of_any_width,
    ],
)
def test_these_loops_are_accepted_and_lose_only_the_filler(loop):
    loader = Loader(PADDED)
    for _ in range(2):
        seen = {(loader.step.filler, is_kept(data)) for data in loop(loader)}
        assert seen == {(False, True), (True, False)}


def one_batch_ahead(loader):
    for batch, _ in itertools.pairwise(loader):
        yield batch


def a_loss_one_batch_ahead(loader):
    for _ in itertools.pairwise(loader):
        yield LOSS


def losses_of_batches_read_three_at_a_time(loader):
    batches = iter(loader)
    while chunk := list(itertools.islice(batches, 3)):
        yield from [LOSS] * len(chunk)


def the_previous_batch_beside_a_loss(loader):
    for number, batch in enumerate(loader):
        yield from [LOSS, batch][: 1 + (number > 0)]


def the_previous_batch_beside_this_one(loader):
    for number, batch in enumerate(loader):
        yield from [batch] * (1 + (number > 0))


def a_total_at_the_last_step(loader):
    for _ in loader:
        yield from [LOSS] * loader.step.last


def a_total_beside_a_loss(loader):
    for _ in loader:
        yield from [LOSS] * (1 + loader.step.last)


def a_count_beside_a_logged_loss(loader):
    for number, _ in enumerate(loader):
        yield from [LOSS] * (number == 1) + [torch.tensor(3)] * loader.step.last


def rows_at_some_steps_without_the_first(loader):
    yield from itertools.islice(loader, 1, None, 2)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "loop",
    [
        one_batch_ahead,
        a_loss_one_batch_ahead,
        losses_of_batches_read_three_at_a_time,
        the_previous_batch_beside_a_loss,
        the_previous_batch_beside_this_one,
        a_total_at_the_last_step,
        a_total_beside_a_loss,
        a_count_beside_a_logged_loss,
        rows_at_some_steps_without_the_first,
    ],
)
def test_these_are_refused_where_there_is_padding_and_only_there(loop, size):
    assert all(map(is_kept, loop(Loader(FULL, size))))
    loader = Loader(PADDED, size)
    for _ in range(2):
        with refused("has padding.*step="):
            for data in loop(loader):
                gather_for_metrics(data)
        assert loader.step.last


@pytest.mark.parametrize("batches", [PADDED, FULL])
def test_a_buffer_is_refused_at_once_even_beside_a_loss(batches):
    with refused(r"data\['kept'\] has 4 rows.*other batches"):
        for number, batch in enumerate(Loader(batches)):
            gather_for_metrics(
                {"loss": LOSS} | {"kept": batch.repeat(2)} if number else {"loss": LOSS}
            )
    assert number == 1


def test_a_named_step_is_taken_at_its_word():
    loader = Loader(PADDED)
    steps = [loader.step for _ in loader]
    assert [gather_for_metrics(LOSS, step=step) is None for step in steps] == [False] * 5 + [True]


@pytest.mark.parametrize("keeps_iterator", [False, True])
def test_a_loop_that_was_left_is_set_aside_when_the_outer_one_goes_on(keeps_iterator):
    inner, outer, kept = Loader(FULL), Loader(PADDED), []
    for batch in outer:
        assert is_kept(batch) != outer.step.filler
        batches = iter(inner)
        assert is_kept(next(batches)) and is_kept(next(batches))
        kept += [batches] * keeps_iterator
        del batches


def test_an_iterator_that_goes_on_within_another_loop_must_be_named():
    batches = iter(Loader(FULL))
    for _ in Loader(PADDED):
        with refused("side by side"):
            gather_for_metrics(next(batches))


def test_a_zip_of_one_round_that_looked_nested_is_found_out():
    def opened_late(loader):
        yield from loader

    with refused("side by side"):
        for batch, _ in zip(Loader(1), opened_late(Loader(FULL)), strict=False):
            gather_for_metrics(batch)


def test_rows_per_token_are_not_taken_for_an_inner_pass_of_that_length():
    inner, outer = Loader(4), Loader(PADDED)
    for number, batch in enumerate(outer):
        if number:
            assert all(map(is_kept, inner))
        assert is_kept(batch.repeat(2)) != outer.step.filler
