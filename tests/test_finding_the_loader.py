"""`gather_for_metrics` finds its loader in ordinary loops, and elsewhere is right or refuses."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tqdm import tqdm

import gatherlib
from gatherlib import Collector, gather_for_metrics

from ranks import rank, refused
from samples import collected, flat, gathered, numbers

pytestmark = [pytest.mark.slow, pytest.mark.ranks(1, 2, 3)]


def read_ahead(batches, depth=1):
    waiting = []
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > depth:
            yield waiting.pop(0)
    yield from waiting


def test_a_loop_under_a_progress_bar_on_one_rank():
    assert gathered(tqdm(numbers(11, 2), disable=rank() > 0)) == list(range(11))


@pytest.mark.parametrize("train_size", [1, 14])
@pytest.mark.parametrize("valid_size", [0, 3, 4, 9])
@pytest.mark.parametrize("evaluate", [gathered, collected])
def test_an_evaluation_nested_in_training(train_size, valid_size, evaluate):
    train, valid, trained = numbers(train_size, 2), numbers(valid_size, 2), []
    for batch in tqdm(train, disable=True):
        assert flat([evaluate(valid)]) == list(range(valid_size))
        trained += gather_for_metrics(batch).tolist()
        assert gather_for_metrics(batch.sum()).dim() == 1
    assert trained == list(range(train_size))


def test_a_whole_pass_nested_in_training():
    train, valid, trained = numbers(14, 2), numbers(11, 2), []
    for batch in train:
        rows = torch.cat(list(valid))
        with refused("loader="):
            gather_for_metrics(rows.sum())
        assert gather_for_metrics(rows).tolist() == list(range(11))
        assert gather_for_metrics(rows * 2).tolist() == list(range(0, 22, 2))
        trained += gather_for_metrics(batch).tolist()
    assert trained == list(range(14))


def test_batches_listed_within_training_are_not_taken_for_training_batches():
    valid = numbers(14, 2)
    for _ in numbers(12, 2):
        with refused("loader="):
            gather_for_metrics(next(iter(list(valid))))


@pytest.mark.parametrize("keep_iterator", [False, True])
def test_a_new_pass_after_break(keep_iterator):
    loader = numbers(11, 2)
    batches = iter(loader) if keep_iterator else loader
    for batch in batches:
        gather_for_metrics(batch)
        break
    assert gathered(loader) == list(range(11))
    with refused("loop has ended"):
        gather_for_metrics(torch.tensor(1))


@pytest.mark.parametrize("samples", [0, 1, 11])
def test_the_whole_pass_after_the_loop(samples):
    rows = flat(numbers(samples, 2))
    got = gather_for_metrics({"x": torch.tensor(rows), "text": list(map(str, rows)), "no": None})
    assert got["x"].tolist() == list(range(samples))
    assert (got["text"], got["no"]) == (list(map(str, range(samples))), None)


def test_the_batches_before_a_break(ranks):
    rows = torch.cat(list(itertools.islice(numbers(30, 2), 2)))
    assert gather_for_metrics(rows).tolist() == list(range(4 * ranks))


def test_two_passes_gathered_after_both():
    first, second = numbers(11, 2), numbers(20, 3)
    rows = [torch.cat(list(loader)) for loader in (first, second)]
    assert [gather_for_metrics(part).tolist() for part in rows] == [[*range(11)], [*range(20)]]


@pytest.mark.ranks(2)
def test_two_passes_that_differ_only_in_a_filler_are_told_apart():
    first, second = numbers(8, 2), numbers(6, 2)
    rows = [torch.cat(list(loader)) for loader in (first, second)]
    with refused("loader="):
        gather_for_metrics(rows[0])
    assert gather_for_metrics(rows[0], loader=first).tolist() == list(range(8))


def test_other_data_after_the_loop_is_refused():
    rows = torch.cat(list(numbers(13, 2)))
    for other in (rows.sum(), rows[:1], rows.repeat(2), {"rows": rows, "seconds": 1.5}):
        with refused("loop has ended.*Collector.*loader=.*`gather`"):
            gather_for_metrics(other)


def test_without_a_prepared_loader():
    with refused("No prepared loader.*gatherlib.gather`"):
        gather_for_metrics(torch.ones(1))
    with refused("has not been read"):
        gather_for_metrics(torch.ones(1), loader=numbers(3, 1))


@pytest.mark.parametrize("wrap", [iter, lambda loader: tqdm(loader, disable=True)])
def test_zipped_loaders_must_be_named(wrap):
    left, right, got = numbers(11, 2), numbers(16, 3), ([], [])
    for a, b in zip(wrap(left), wrap(right), strict=True):
        if wrap is iter or got[0]:  # tqdm opens its loader late, so step 0 looks nested.
            with refused("side by side.*loader="):
                gather_for_metrics(a)
        got[0].extend(gather_for_metrics(a, loader=left).tolist())
        got[1].extend(gather_for_metrics(b, loader=right).tolist())
    assert got == (list(range(11)), list(range(16)))


@pytest.mark.parametrize("samples", [11, 12, 14])
@pytest.mark.parametrize("depth", [1, 2, 99])
@pytest.mark.parametrize("named", [False, True])
def test_batches_read_ahead_are_right_until_they_are_refused(samples, depth, named, ranks):
    loader, got = numbers(samples, 2), []
    with refused("step="):
        for batch in read_ahead(loader, depth):
            got.append(gather_for_metrics(batch, loader=loader if named else None).tolist())
    assert got == [rows.tolist() for rows in torch.arange(samples).split(2 * ranks)][: len(got)]
    results = Collector(loader)
    with refused("step="):
        for batch in read_ahead(loader, depth):
            results.add(batch)


@pytest.mark.parametrize("depth", [1, 99])
def test_batches_read_ahead_with_their_steps(depth):
    loader, got = numbers(13, 2), []
    results = Collector(loader)
    for batch, step in read_ahead(((batch, loader.step) for batch in loader), depth):
        got += gather_for_metrics(batch, step=step).tolist()
        results.add(batch, step=step)
    assert got == results.gather().tolist() == list(range(13))
    with refused("another loader"):
        Collector(numbers(3, 1)).add(batch, step=step)


@pytest.mark.ranks(2)
def test_batches_from_another_thread_are_refused():
    batches = iter(numbers(11, 2))
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(next, batches).result()
    with refused("Another thread.*step="):
        gather_for_metrics(batch)


def test_gathering_at_some_steps_only(ranks):
    rounds = torch.arange(25).split(2 * ranks)
    for number, batch in enumerate(numbers(25, 2)):
        if number % 2 == 0:
            assert gather_for_metrics(batch).equal(rounds[number])
            assert gather_for_metrics(batch.sum()).sum() == rounds[number].sum()


@pytest.mark.ranks(2, 3)
def test_several_batches_at_once_are_refused():
    first, second = itertools.islice(batches := iter(numbers(25, 2)), 2)
    with refused("other batches.*Collector"):
        gather_for_metrics(torch.cat([first, second]))
    assert next(batches).numel()


@pytest.mark.ranks(2)
def test_ranks_at_different_calls_are_told_where_each_is():
    for number, batch in enumerate(numbers(8, 2)):
        if number == rank():
            with refused("rank 0: gather_for_metrics at step 0.*rank 1: .* at step 1"):
                gather_for_metrics(batch)
    with refused("different options.*dst=0.*dst=1"):
        gatherlib.gather(1, dst=rank())


@pytest.mark.parametrize("shape", [(), (1,)])
def test_logging_every_few_steps_up_to_a_padded_last_round(shape, ranks):
    samples = 2 * ranks * 7 + 1
    for number, batch in enumerate(tqdm(numbers(samples, 2), disable=rank() > 0), 1):
        if number % 4 == 0:
            sums = gather_for_metrics(batch.sum().view(shape))
    assert (number, sums.tolist()) == (8, [samples - 1])


def test_logging_every_third_step_in_every_epoch(ranks):
    loader, want = numbers(10 * ranks + 2, 2), 10 * ranks + 1
    for _ in range(3):
        logs = [gather_for_metrics(b.max()) for n, b in enumerate(loader, 1) if n % 3 == 0]
        assert [log.tolist() for log in logs[1:]] == [[want]]


@pytest.mark.ranks(2)
def test_an_old_loader_that_one_rank_still_holds():
    old = numbers(11, 2)
    list(old)
    old = old if rank() else None
    assert gather_for_metrics(torch.cat(list(numbers(20, 3)))).tolist() == list(range(20))


def test_an_evaluation_that_is_cut_short_within_training():
    valid, trained = numbers(99, 2), []
    for batch in numbers(14, 2):
        for number, inner in enumerate(valid):
            if number == 2:
                break
            gather_for_metrics(inner)
        trained += gather_for_metrics(batch).tolist()
    assert trained == list(range(14))
