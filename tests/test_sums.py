"""`Sums`, and `Mean` by key."""

import collections
import gc
import itertools
import math
import shutil

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from gatherlib import Collector, Mean, Sums, prepare, sums
from gatherlib.passes.labels import Label
from gatherlib.storage import batch_files, sums_store

from ranks import ROOT, counting_collectives, everyones, rank, refused, run_on_ranks
from samples import assert_same, flat, numbers

pytestmark = pytest.mark.slow

Pair = collections.namedtuple("Pair", "left right")


def summed(loader, data, by=lambda batch: None):
    totals = Sums(loader)
    for batch in loader:
        totals.add(data(batch), by=by(batch))
    return totals.compute()


def statistics(ids):
    return {
        "matrix": torch.bincount(ids % 3 * 3 + ids % 2, minlength=9).view(3, 3),
        "pair": Pair(ids.numpy().sum(), [ids.sum().half(), len(ids), len(ids) / 2]),
        "words": collections.Counter(f"w{i // 4}" for i in ids.tolist()),
    }


def expected(count):
    want = statistics(torch.arange(count))
    want["pair"].right[0] = torch.tensor(sum(range(count)), dtype=torch.float64)
    return want


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("options", [{}, {"even_steps": False}, {"balance": True}])
@pytest.mark.parametrize("count", [1, 23])
def test_any_nest_of_any_shapes(count, options):
    got = summed(numbers(count, 2, **options), statistics)
    assert_same(got, expected(count))
    assert list(got["words"]) == list(expected(count)["words"])


@pytest.mark.ranks(3)
def test_any_number_of_adds_in_a_step_and_none_communicates():
    loader = numbers(20, 1)
    totals, batches = Sums(loader), iter(loader)
    first = next(batches)
    with counting_collectives() as count:
        for batch in itertools.chain([first], batches):
            for _ in range(batch % 4):
                totals.add(1)
        assert count() == 0 and totals.compute() == 30 and count() == 1
    assert summed(numbers(0, 1), None) == {}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("even_batches", [False, True])
@pytest.mark.parametrize(
    "keys", [lambda b: b % 3, lambda b: (b % 3).numpy(), lambda b: list(b % 3)]
)
def test_by_key(keys, even_batches):
    loader = numbers(11, 2, even_batches=even_batches)
    got = summed(loader, lambda b: {"id": b[:, None], "n": [1] * len(b)}, keys)
    want = [(0, 18, 4), (1, 22, 4), (2, 15, 3)]
    assert_same(got, {key: {"id": torch.tensor([ids]), "n": n} for key, ids, n in want})
    mean = Mean(loader)
    for batch in loader:
        mean.add(batch, torch.ones_like(batch), by=keys(batch))
    assert mean.compute() == {0: 4.5, 1: 5.5, 2: 5.0}


@pytest.mark.ranks(1, 3)
def test_integers_are_exact_and_floats_lose_nothing_to_the_split():
    assert summed(numbers(5, 1), lambda b: 2**70 + 1) == 5 * 2**70 + 5
    assert summed(numbers(5, 1), lambda b: b + 2**60).item() == 5 * 2**60 + 10
    with refused("too large for int64"):
        summed(numbers(9, 1), lambda b: b + 2**60)
    values = torch.tensor([2.0**60, *np.linspace(0, 1, 998), -(2.0**60)], dtype=torch.float32)
    assert summed(numbers(1000, 1), lambda b: values[b]).item() == math.fsum(values.tolist())
    assert summed(numbers(4, 1), lambda b: b * math.inf if b else b).item() == math.inf


@pytest.mark.ranks(3)
def test_large_sums_travel_a_few_ranks_at_a_time(monkeypatch):
    monkeypatch.setattr(sums, "_BYTES_AT_ONCE", 1000)
    assert_same(summed(numbers(23, 2), statistics), expected(23))


@pytest.mark.ranks(2)
def test_what_cannot_be_summed_is_named():
    with refused(r"data\['x'\] cannot be summed.*rank 0: shape \(1,\).*rank 1: shape \(2,\)"):
        summed(numbers(2, 1), lambda b: {"x": torch.ones(b + 1)})
    for data, by, message in [
        (lambda b: torch.ones(b[0] + 1), lambda b: None, "earlier: shape.*now: shape.*minlength"),
        (lambda b: {"x": "text"}, lambda b: None, r"data\['x'\] must be a real number"),
        (torch.sum, lambda b: b, "one row for each key"),
        (lambda b: b, lambda b: "ab", "`by` must be a list"),
        (lambda b: b, lambda b: b if b[0] < 4 else None, "in every call"),
    ]:
        with refused(message):
            summed(numbers(8, 2), data, by)
    with refused("even_batches=True"):
        summed(numbers(8, 2, even_batches=True), torch.sum)


@pytest.mark.ranks(2)
def test_batches_that_are_read_in_chunks_are_refused():
    loader = numbers(7, 1)
    totals, batches = Sums(loader), iter(loader)
    while chunk := list(itertools.islice(batches, 2)):
        for batch in chunk:
            totals.add(batch)
    with refused("read ahead.*step="):
        totals.compute()


@pytest.mark.ranks(2)
def test_means_that_were_made_in_another_order_are_told_apart_by_name():
    loader = numbers(4, 1)
    means = {key: Mean(loader, name=key) for key in ["de", "en"][:: 1 - 2 * rank()]}
    for _ in loader:
        means["de"].add(1, 1), means["en"].add(100, 1)
    with refused("rank 0: .*Mean 'de'.*rank 1: .*Mean 'en'"):
        next(iter(means.values())).compute()
    assert [means[key].compute() for key in sorted(means)] == [1, 100]


@pytest.mark.ranks(1)
def test_memory_is_flat_over_100_000_steps():
    loader, matrix, sizes = numbers(100_000, 1), torch.ones(150, 150, dtype=torch.int64), []
    totals = Sums(loader)
    for number, _ in enumerate(loader):
        totals.add(matrix)
        if number in (1000, 99_999):
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 5e6 and totals.compute().eq(100_000).all()


def job(folder, stop=None, with_rows=False):
    """Returns the samples that were run, and the results unless it is stopped."""
    sums_store._DELAY_SECONDS, sums_store._BYTES_PER_SECOND = 0, math.inf
    loader, seen = prepare(DataLoader(range(23), 2, shuffle=True)), []
    totals = Sums(loader, folder=folder, resume="a")
    rows = Collector(loader, folder=folder, resume="a") if with_rows else None
    for batch in itertools.islice(loader, stop):
        for ids in batch.split(1):
            totals.add(statistics(ids))
        seen += batch.tolist() * (not loader.step.filler)
        rows and rows.add(batch)
    ids = rows and sorted(rows.gather(partial=bool(stop)).tolist())
    return len(flat(everyones(seen))), None if stop else totals.compute(), ids


@pytest.mark.parametrize("with_rows", [False, True])
def test_it_resumes_on_other_ranks_alone_or_beside_a_collector(with_rows, tmp_path):
    run_on_ranks(2, lambda: job(tmp_path, 3, with_rows)[0])

    def resume(left):
        samples, totals, ids = job(tmp_path, None, with_rows)
        assert_same(totals, expected(23))
        assert (samples, ids) == (left, list(range(23)) if with_rows else None)

    run_on_ranks(3, lambda: resume(15))  # The step that was under way is run again.
    run_on_ranks(1, lambda: resume(0))


def test_a_damaged_stretch_is_run_again_and_a_double_one_is_refused(tmp_path):
    run_on_ranks(1, lambda: job(tmp_path)[0])
    files = batch_files.files_in(tmp_path / "sums")
    files[2].write_bytes(b"torn")
    run_on_ranks(2, lambda: assert_same(job(tmp_path)[:2], (2, expected(23))))
    rows = batch_files.Reader().load(batch_files.entries_of(files[0]))
    other = rows[0]._replace(place=99)
    batch_files.write(tmp_path / "sums", batch_files.run_of(files[0]), [(other, Label(0))])
    with refused("fewer batches|twice"):
        job(tmp_path)


@pytest.mark.ranks(1)
def test_stored_sums_resume(tmp_path):
    """tests/stored/sums-2 holds the first three batches of `job`. Never regenerate it."""
    folder = shutil.copytree(ROOT / "tests/stored/sums-2", tmp_path / "copy")
    assert_same(job(folder)[:2], (17, expected(23)))


@pytest.mark.ranks(1)
def test_a_last_step_that_was_left_half_way_is_not_stored(tmp_path):
    def run(is_left):
        loader = prepare(DataLoader(range(4), 2))
        sums = Sums(loader, folder=tmp_path, resume="a")
        for batch in loader:
            sums.add(batch[0])
            if is_left and loader.step.last:
                break
            sums.add(batch[1])
        return sums.compute(partial=is_left)

    assert (run(True), run(False)) == (3, 6)


@pytest.mark.ranks(2)
def test_keys_may_be_tuples_of_tensors():
    loader = prepare(DataLoader(range(6), 4))
    sums = Sums(loader)
    for batch in loader:
        sums.add(batch, by=list(zip("aaaa", batch % 2, strict=False)))
    assert sums.compute() == {("a", 0): 6, ("a", 1): 9}
