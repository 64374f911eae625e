"""Windows, epochs, plans and resuming."""

import copy
import io
import itertools
import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from gatherlib import (
    Collector,
    GatherError,
    accumulate,
    count_batches,
    gather_for_metrics,
    plan_steps,
    prepare,
)

from loaders import SHUFFLED, Packed, Passing
from ranks import counting_collectives, everyones, rank, refused, seed_all
from samples import Growing, Stream, flat, gathered, numbers


def sizes(*arguments, **options):
    return [len(window) for window in accumulate(*arguments, **options)]


def test_windows_are_never_empty():
    assert sizes(numbers(10, 1), 1) == [1] * 10
    assert sizes(numbers(10, 1), 4) == [4, 4, 2]
    assert sizes(numbers(8, 1), 4) == sizes(numbers(15, 2), 4) == [4, 4]
    assert sizes(numbers(0, 1), 4, epochs=2) == sizes(numbers(5, 1), 4, max_steps=0) == []


@pytest.mark.parametrize(
    "tail, want", [("flush", [2, 2, 1] * 3), ("carry", [2] * 7 + [1]), ("drop", [2] * 6)]
)
def test_the_tail(tail, want):  # transformers 33455
    windows = list(accumulate(numbers(9, 2), 2, epochs=3, tail=tail))
    assert list(map(len, windows)) == want
    assert [window.step for window in windows] == list(range(1, len(want) + 1))
    assert windows[-1].epoch == (2.8 if tail == "drop" else 3.0)


def test_a_short_window_is_scaled_for_its_own_batches():  # DeepSpeed 7439
    assert [window.scale for window in accumulate(numbers(6, 1), 4)] == [1 / 4, 1 / 2]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", [Stream, Packed])
def test_the_epoch_of_a_stream(kind, ranks):  # transformers 42336, trl 943
    loader = prepare(DataLoader(kind(range(10 * ranks))))
    tenths = [step / 10 for step in range(1, 21)]
    run = accumulate(loader, 1, max_steps=20, batches_per_epoch=count_batches(loader))
    assert [window.epoch for window in run] == tenths
    run = accumulate(loader, 1, max_steps=20)
    assert [window.epoch for window in run] == [None] * 9 + tenths[9:]
    for wrong in (9, 11):
        with refused(f"batches_per_epoch is {wrong}"):
            sizes(loader, 1, batches_per_epoch=wrong)


def test_a_stream_runs_for_a_number_of_epochs():  # datasets 5773
    loader = DataLoader(Stream(range(5)), 2)
    assert len(sizes(loader, 1, epochs=2)) == plan_steps(loader, 1, epochs=2).total_steps == 6


@pytest.mark.ranks(2)
def test_it_sets_the_epoch():
    run = accumulate(prepare(DataLoader(range(20), sampler=Growing())), 9, epochs=3)
    assert [(w.samples, w.samples_seen, w.epoch) for w in run] == [
        (5, 5, 1),
        (6, 11, 2),
        (7, 18, 3),
    ]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("tail", ["flush", "carry"])
@pytest.mark.parametrize("even_batches", [False, True])
def test_the_gradient_is_that_of_one_large_batch(tail, even_batches):
    torch.manual_seed(0)
    inputs, mask = torch.randn(17, 6, 3).double(), torch.rand(17, 6) < 0.6
    reference = torch.nn.Linear(3, 1).double()
    model = DistributedDataParallel(copy.deepcopy(reference))

    def losses(network, ids):
        return (network(inputs[ids]).squeeze(-1).square() * mask[ids]).sum(1)

    loader, seen = numbers(17, 2, even_batches=even_batches), []
    for window in accumulate(loader, 2, epochs=2, tail=tail, count=lambda ids: mask[ids].sum()):
        ids, exchanges = [], 0
        for batch in window:
            with window.no_sync(model):
                scale = window.sample_scales if even_batches else window.scale
                loss = (losses(model, batch) * scale).sum()
                with counting_collectives() as count:
                    loss.backward()
                    exchanges += count()
            ids += gather_for_metrics(batch).tolist()
        assert (window.count, window.samples, exchanges) == (mask[ids].sum(), len(ids), 1)
        (losses(reference, ids).sum() / mask[ids].sum()).backward()
        torch.testing.assert_close(model.module.weight.grad, reference.weight.grad)
        model.zero_grad(), reference.zero_grad()
        seen += ids
    assert seen == list(range(17)) * 2 and window.count_seen == 2 * mask.sum()


@pytest.mark.ranks(3)
def test_gathers_inside_and_after_a_window():
    loader, valid, rows = numbers(15, 2), numbers(3, 2), []
    results = Collector(loader)
    for window in accumulate(loader, 2):
        for batch in window:
            results.add(batch)
            assert gathered(valid) == [0, 1, 2]
            assert (window.scale == 0) == loader.step.filler
            if window.is_last_batch:
                sums = gather_for_metrics(batch.sum())
        rows += gather_for_metrics(torch.cat(list(window))).tolist()
        with refused("loop has ended"):
            gather_for_metrics(batch.sum())
    assert rows == results.gather().tolist() == list(range(15))
    assert sums.tolist() == [25, 14]


SCHEDULES = st.fixed_dictionaries(
    {
        "steps": st.integers(1, 5),
        "epochs": st.none() | st.integers(0, 3),
        "max_steps": st.none() | st.integers(0, 12),
        "tail": st.sampled_from(["flush", "carry", "drop"]),
    }
)


def check_plan(loader, schedule):
    try:
        plan = plan_steps(loader, **schedule)
    except GatherError:
        with refused("never be reached"):
            sizes(loader, **schedule)
        return None
    got = sizes(loader, **schedule)
    assert (len(got), got[-1] if got else 0) == (plan.total_steps, plan.last_window)
    first = [w for w in accumulate(loader, **schedule) if w.epoch is None or w.epoch <= 1]
    if schedule["max_steps"] is None and schedule["epochs"] != 0:
        assert len(first) == plan.steps_per_epoch
    assert sum(everyones(sum(loader.step.filler for _ in loader))) == plan.fillers
    return plan


@given(st.integers(0, 25), st.integers(1, 4), SCHEDULES)
def test_the_plan_is_what_accumulate_yields(samples, batch_size, schedule):
    if plan := check_plan(numbers(samples, batch_size), schedule):
        assert plan == plan_steps(samples, batch_size=batch_size, **schedule)


@pytest.mark.ranks(2, 3)
@pytest.mark.slow
def test_the_plan_holds_on_several_ranks(ranks):
    dice = random.Random(ranks)
    for _ in range(40):
        samples, size, drop = dice.randrange(30), dice.randint(1, 4), dice.random() < 0.3
        schedule = {
            "steps": dice.randint(1, 4),
            "epochs": dice.choice([None, 1, 3]),
            "max_steps": dice.choice([None, 2, 9]),
            "tail": dice.choice(["flush", "carry", "drop"]),
        }
        kind, sharded = dice.choice([list, Packed]), dice.random() < 0.3
        first = sharded * 100 * rank()
        original = DataLoader(
            kind(range(first, first + samples + sharded * 3 * rank())), size, drop_last=drop
        )
        plan = check_plan(prepare(original, sharded=sharded), schedule)
        if plan and not sharded:
            layout = {"batch_size": size, "ranks": ranks, "drop_last": drop}
            assert plan == plan_steps(samples, **layout, **schedule)


def test_counting_reads_the_stream_and_leaves_no_trace():
    assert count_batches(DataLoader(Packed(range(2)))) == 2
    assert count_batches(DataLoader(Stream(range(6)), 2, num_workers=2)) == 4
    assert count_batches(DataLoader(Stream(range(10)), 3), limit=4) == 4
    before = random.getstate(), torch.get_rng_state()
    assert count_batches(SHUFFLED["stream"](0)) == count_batches(SHUFFLED["lazy"](0)) == 6
    assert random.getstate() == before[0] and torch.get_rng_state().equal(before[1])


def test_endless_and_one_shot_streams_are_refused():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.count()

    for limit in ({}, {"limit": 5}):
        with refused("may be endless"):
            count_batches(DataLoader(Endless(), 2), **limit)
    assert sizes(DataLoader(Endless()), 2, max_steps=3) == [2] * 3
    untouched = iter(range(5))
    for stream in (untouched, DataLoader(Stream(untouched)), DataLoader(Passing(iter(range(5))))):
        with refused("read only once"):
            count_batches(stream)
    assert next(untouched) == 0
    for length in ({"epochs": 2}, {"max_steps": 9}):
        with refused("read only once"):
            sizes(DataLoader(Passing(iter(range(5)))), 1, **length)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["shuffle", "generator", "numpy", "persistent", "stream"])
@pytest.mark.parametrize("tail", ["flush", "carry"])
def test_a_restored_run_has_the_batches_of_an_uninterrupted_one(name, tail):
    def start(seed):
        seed_all(seed + rank())
        return accumulate(prepare(SHUFFLED[name](seed)), 2, epochs=3, tail=tail)

    def describe(window):
        torch.rand(3), random.random()  # Dropout
        return window.step, window.epoch, window.samples_seen, flat(window)

    run, whole = start(0), []
    states = [run.state_dict()]
    for window in run:
        whole.append(describe(window))
        states.append(run.state_dict())
    for done in range(1, len(states)):
        file = io.BytesIO()
        torch.save(json.loads(json.dumps(everyones(states[done])[0])), file)
        run = start(99)
        run.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert run.state_dict() == states[done]
        assert list(map(describe, run)) == whole[done:]


@pytest.mark.ranks(2)
def test_sharded_runs_resume_from_each_ranks_own_state():
    def start():
        own = DataLoader(range(5 + 4 * rank()), shuffle=True)
        return accumulate(prepare(own, sharded=True), 2, epochs=2)

    run = start()
    whole = [(flat(window), run.state_dict()) for window in run]
    run = start()
    run.load_state_dict(whole[2][1])
    assert list(map(flat, run)) == [rows for rows, _ in whole[3:]]
    run.load_state_dict(everyones(whole[2][1])[1 - rank()])
    with refused("each rank saves and loads its own"):
        list(run)


def test_a_changed_plan_is_refused():
    run = accumulate(numbers(10, 2), 2, epochs=2)
    next(iter(run))
    state = run.state_dict()
    assert [window.step for window in run] == [2, 3, 4, 5, 6]
    with refused("steps was 2, is 3"):
        accumulate(numbers(10, 2), 3, epochs=2).load_state_dict(state)
    with refused("batch_size was 2, is 1"):
        accumulate(numbers(10, 1), 2, epochs=2).load_state_dict(state)
    for data in (range(12), range(2), None):
        original = DataLoader(data or range(10), 2, sampler=None if data else range(9, -1, -1))
        with refused("plan has changed|not give the batches of the saved run"):
            changed = accumulate(original, 2, epochs=2)
            changed.load_state_dict(state)
            list(changed)


@pytest.mark.ranks(2)
def test_what_cannot_be_right_is_refused():
    for make, message in [
        (lambda: accumulate(DataLoader(range(4)), 1), "all the data"),
        (lambda: accumulate(numbers(4, 1, even_steps=False), 1), "every rank in every step"),
        (lambda: accumulate(numbers(4, 1), 0), "at least 1"),
        (lambda: accumulate(numbers(4, 1), 1, epochs=1.5), "whole number"),
        (lambda: accumulate(numbers(4, 1), 1, tail="keep"), "'flush'"),
        (lambda: accumulate(numbers(4, 1), 1, count=lambda b: 1 // rank()), "rank 0.*ZeroDiv"),
        (lambda: accumulate(numbers(4, 3, even_batches=True), 1), "sample_scales"),
        (lambda: accumulate(prepare(DataLoader(range(4), None)), 1), "count="),
    ]:
        with refused(message):
            _ = next(iter(make())).scale


@pytest.mark.ranks(2)
def test_a_window_with_a_filler_has_no_common_scale():
    (window,) = accumulate(numbers(3, 1), 2)
    assert [window.scale for _ in window] == [2 / 3, 0 if rank() else 2 / 3]
    if rank():
        with refused("no common `scale`"):
            _ = window.scale


@pytest.mark.ranks(2)
def test_fsdp2_exchanges_gradients_once_for_each_window():
    model = torch.nn.Linear(2, 2, bias=False)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    (window,) = accumulate(numbers(5, 1), 3)
    has_gradient = []
    for batch in window:
        with window.no_sync(model):
            (model(batch.float().expand(1, 2)).sum() * window.scale).backward()
        has_gradient.append(model.weight.grad is not None)
    assert has_gradient == [False, False, True]
    torch.testing.assert_close(model.weight.grad.full_tensor(), torch.full((2, 2), 2.0))


@pytest.mark.ranks(1, 2)
def test_a_samplers_length_is_not_trusted(ranks):  # sentence-transformers 3348
    class Estimate(list):
        def __len__(self):
            return 3

    loader = prepare(DataLoader(range(6), batch_sampler=Estimate([[0, 5], [1], [2], [3], [4]])))
    steps = -(-5 // ranks)
    assert plan_steps(loader).total_steps == count_batches(loader) == steps
    assert [w.epoch for w in accumulate(loader, 1)] == [n / steps for n in range(1, steps + 1)]


@pytest.mark.ranks(2)
def test_samples_that_collate_drops_are_not_counted():
    def present(rows):
        return torch.tensor([row for row in rows if row])

    missing = DataLoader([1, None, 3, None, 5, 6], 2, collate_fn=present)
    assert [(w.samples, w.count) for w in accumulate(prepare(missing), 2)] == [(4, 4)]
    filtered = prepare(DataLoader([1, 0, 3, 4], 2, collate_fn=present))
    with refused("fewer rows than it got.*count="):
        _ = next(iter(accumulate(filtered, 1))).scale
    assert next(iter(accumulate(filtered, 1, count=len))).scale == 2 / 3


@pytest.mark.ranks(2)
def test_a_model_that_nothing_synchronises_is_refused():
    (window,) = accumulate(numbers(4, 1), 2)
    wrapped = DistributedDataParallel(torch.nn.Linear(1, 1))
    for _ in window:
        with refused("Nothing synchronises this Linear"), window.no_sync(wrapped.module):
            pass
        with window.no_sync(torch.nn.Sequential(wrapped)):
            assert wrapped.require_backward_grad_sync == window.is_last_batch
