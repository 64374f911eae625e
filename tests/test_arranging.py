"""The order of a Collector's rows, the side of its padding, and each step's seed."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import gatherlib

from ranks import rank, refused, run_on_ranks
from samples import Stream, assert_same, collected, flat, numbers

pytestmark = pytest.mark.slow


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("even_batches", [True, False])
def test_rows_in_the_order_of_the_data_set(even_batches, tmp_path):
    for folder in (None, tmp_path):
        loader = gatherlib.prepare(DataLoader(range(11), 2, True), even_batches=even_batches)
        results = gatherlib.Collector(loader, folder=folder)
        for batch in loader:
            assert loader.step.indices == batch.tolist()[: len(loader.step.indices)]
            results.add({"id": batch, "text": list(map(str, batch.tolist()))})
        want = {"id": torch.arange(11), "text": list(map(str, range(11)))}
        assert_same(results.gather(order="dataset"), want)


@pytest.mark.ranks(2)
def test_an_order_that_cannot_be_had_is_refused():
    for data, make, order, message in [
        (range(5), torch.sum, "dataset", "one row per sample"),
        (Stream(range(5)), torch.neg, "dataset", "A stream"),
        (range(5), torch.neg, "random", "'loader' or 'dataset'"),
    ]:
        loader = gatherlib.prepare(DataLoader(data, 2))
        results = gatherlib.Collector(loader)
        for batch in loader:
            results.add(make(batch))
        with refused(message):
            results.gather(order=order)
        assert len(results.gather()) in (3, 5)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("odd_place", [None, 0, 1, 7])
def test_batches_kept_in_columns_mix_with_others(odd_place):
    def make(batch):
        ids = batch.repeat(1 + batch.item() % 3)
        return {"id": ids, "wide": ids[:, None].repeat(1, 1 + (batch.item() == odd_place))}

    parts = [make(batch) for batch in DataLoader(range(11))]
    got = collected(numbers(11, 1), make, pad_value=-1)
    assert got["id"].tolist() == got["wide"][:, 0].tolist() == flat(part["id"] for part in parts)
    assert got["wide"].shape[1] == 1 + (odd_place is not None)


@pytest.mark.ranks(2)
def test_padding_on_either_side():
    ids = torch.ones(1, 1 + rank(), dtype=torch.int64)
    data = {"prompt": ids, "answer": ids, "names": np.full(ids.shape, "a")}
    values = {"prompt": 0, "answer": 0, "names": ""}
    sides = {"prompt": "left", "names": "left"}
    want = {"prompt": [[0, 1], [1, 1]], "answer": [[1, 0], [1, 1]], "names": [["", "a"], ["a"] * 2]}
    options = {"pad_value": values, "pad_side": sides}
    results = [
        gatherlib.gather(data, **options),
        collected(numbers(2, 1), lambda _: data, **options),
    ]
    results += [gatherlib.gather_for_metrics(data, **options) for _ in numbers(2, 1)]
    assert [{key: x.tolist() for key, x in result.items()} for result in results] == [want] * 3
    with refused("different options"):
        gatherlib.gather(ids, pad_value=0, pad_side=["left", "right"][rank()])


@pytest.mark.parametrize("data", [range(9), Stream(range(9))], ids=["indexed", "stream"])
def test_a_steps_seed_is_the_same_on_any_ranks_and_after_a_resume(data, tmp_path):
    def seeds(folder=None, stop=None):
        loader = gatherlib.prepare(DataLoader(data, 2))
        results = gatherlib.Collector(loader, folder=folder, resume=folder and "a")
        for _ in itertools.islice(loader, stop):
            results.add(loader.step.seed)
        return results.gather(partial=bool(stop))

    want = run_on_ranks(1, seeds)[0]
    assert len(set(want)) == 5 and run_on_ranks(3, seeds)[1] == want
    run_on_ranks(2, lambda: seeds(tmp_path, 1))
    assert run_on_ranks(1, lambda: (torch.manual_seed(5), seeds(tmp_path))[1])[0] == want
