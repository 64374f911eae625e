"""`Collector` and `Mean`."""

import gc
import math

import numpy as np
import pytest
import torch

from gatherlib import Collector, Mean, Rows

from ranks import rank, refused
from samples import assert_same, collected, numbers

pytestmark = pytest.mark.ranks(1, 3)


def mean_of(loader, terms):
    mean = Mean(loader)
    for batch in loader:
        mean.add(*terms(batch))
    return mean.compute()


def test_add_copies_what_it_keeps():
    scratch, record = torch.zeros(1, 9000), {"id": 0}

    def reuse(batch):
        record["id"] = batch.item()
        return scratch.fill_(batch.item()), scratch.numpy(), Rows([scratch]), [record]

    tensor, array, rows, records = collected(numbers(5, 1), reuse)
    assert tensor[:, 0].tolist() == array[:, 0].tolist() == [row[0, 0] for row in rows]
    assert tensor[:, 0].tolist() == [record["id"] for record in records] == list(range(5))


def test_only_dst_gets_the_result_and_it_can_be_asked_for_again(ranks):
    loader = numbers(7, 2)
    results = Collector(loader)
    for batch in loader:
        if not loader.step.filler:
            results.add(batch)
    with refused("`dst` must be a rank"):
        results.gather(dst=ranks)
    assert_same(results.gather(dst=ranks - 1), torch.arange(7) if rank() == ranks - 1 else None)
    assert_same(results.gather(), torch.arange(7))


def test_ragged_batches_are_padded_or_refused_at_add():
    def tokens(batch):
        return torch.ones(1, batch.item() + 1, dtype=torch.int64)

    assert_same(collected(numbers(7, 1), tokens, pad_value=0), torch.ones(7, 7).long().tril())
    loader = numbers(30, 1)
    with refused("differs in shape.*earlier batches.*step 1.*pad_value"):
        collected(loader, tokens)
    assert loader.step.number == 1


def test_an_empty_pass():
    assert collected(numbers(0, 2)) == []
    with refused("counts add up to 0"):
        mean_of(numbers(0, 2), None)


@pytest.mark.parametrize(
    "make, add, finish",
    [
        (Collector, Collector.add, Collector.gather),
        (Mean, lambda mean, batch: mean.add(batch.sum(), len(batch)), Mean.compute),
    ],
)
def test_a_pass_that_is_not_whole_is_refused(make, add, finish, ranks):
    loader = numbers(12, 2)
    results = make(loader)
    for batch in loader:
        if batch[0] != 2:
            add(results, batch)
        if loader.step.number == 0:
            with refused("pass has not ended.*partial=True"):
                finish(results)
    with refused(f"was given {6 // ranks - 1} of this rank's {6 // ranks} batches"):
        finish(results)
    rest = torch.tensor([0, 1, *range(4, 12)])
    assert_same(finish(results, partial=True), rest if make is Collector else 6.1)
    with refused("no current batch"):
        add(results, batch)
    with refused("earlier pass"):
        for batch in loader:
            add(results, batch)


@pytest.mark.parametrize("options", [{}, {"even_steps": False}])
@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.item, torch.Tensor.numpy])
def test_mean_is_weighted_by_its_counts(options, convert):
    terms = lambda b: (convert((b * b).sum()), convert(b.sum()))  # noqa: E731
    assert mean_of(numbers(7, 2, **options), terms) == 91 / 21


def test_mean_sums_in_float64_whatever_the_split():
    values = torch.tensor([2.0**60, *np.linspace(0, 1, 998), -(2.0**60)], dtype=torch.float32)
    got = mean_of(numbers(1000, 1), lambda b: (values[b].sum(), 1))
    assert got == math.fsum(values.tolist()) / 1000


def test_mean_holds_no_graph_and_no_more_memory_as_it_goes():
    loader = numbers(3000, 1)
    mean = Mean(loader)
    for _ in loader:
        mean.add(torch.ones((), requires_grad=True), 1)
    held = [x for x in gc.get_objects() if type(x) is torch.Tensor and not x.dim()]
    assert len(held) < 600 and len(loader.log.latest_loop.runs) == 1
    assert not any(term.requires_grad for term in held)


def test_mean_passes_on_what_is_not_finite():
    assert mean_of(numbers(4, 1), lambda b: (math.inf, 1)) == math.inf
    assert math.isnan(mean_of(numbers(4, 1), lambda b: (math.inf * (-1) ** b.item(), 1)))


def test_mean_with_even_batches_needs_values_per_sample():
    loader = numbers(7, 2, even_batches=True)
    assert mean_of(loader, lambda b: (b, torch.ones_like(b))) == 3.0
    with refused("one row per sample"):
        mean_of(loader, lambda b: (b.sum(), len(b)))


def test_mean_refuses_what_is_no_total():
    with refused("two scalars"):
        mean_of(numbers(7, 2), lambda b: (b, len(b)))
    with refused("count.* must be a real number"):
        mean_of(numbers(7, 2), lambda b: (1.0, "two"))


def test_a_batch_added_twice_on_one_rank_is_refused_on_all(ranks, caplog):
    loader = numbers(6, 1)
    results = Collector(loader)
    for batch in loader:
        results.add(batch)
        if batch == 4:
            results.add(batch * 100)
            assert "twice" in caplog.text
    with refused(f"given step {4 // ranks} twice"):
        results.gather()
    assert results.gather(partial=True).tolist() == list(range(6))
