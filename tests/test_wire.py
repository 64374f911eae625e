"""What a gather costs, and that every size arrives."""

import pickle
import time
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed as dist

import gatherlib
from gatherlib import Collector, Mean, Rows, gather, gather_for_metrics, settings

from ranks import counting_collectives, rank, refused
from samples import assert_same, collected, numbers


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("fields", [1, 200])
def test_a_steady_state_call_is_one_collective(fields):
    costs = []
    for batch in numbers(95, 4):
        width = 1 + int(batch[0]) % 7
        data = dict.fromkeys(range(fields), batch)
        data |= {"ragged": batch[:, None].expand(-1, width), "text": ["x" * width] * len(batch)}
        with counting_collectives() as count:
            gather_for_metrics(data, pad_value=0)
            gather_for_metrics(batch.sum(), dst=0)
            costs.append(count())
    assert costs[0] <= 3 and set(costs[1:]) == {2}


@pytest.mark.ranks(2)
def test_adding_does_not_communicate():
    loader = numbers(41, 4)
    results, mean = Collector(loader), Mean(loader)
    batches = iter(loader)
    results.add(next(batches))
    mean.add(0, 1)
    with counting_collectives() as count:
        for batch in batches:
            results.add(batch)
            mean.add(batch.sum(), len(batch))
        assert count() == 0
        results.gather()
        mean.compute()
        assert count() <= 4, "the rows' order, the rows, the sums, and one frame that grows"


@pytest.mark.ranks(2)
def test_large_tensors_are_not_pickled(monkeypatch):
    pickles, loads = [], pickle.loads

    def watch(data, **options):
        pickles.append(len(data))
        return loads(data, **options)

    monkeypatch.setattr(pickle, "loads", watch)
    large = torch.full((1000, 1000), float(rank()))
    got = gather({"x": large, "array": large.numpy(), "records": [{"x": large}]})
    assert got["x"].sum() == got["array"].sum() == got["records"][1]["x"].sum() == 1e6
    assert 0 < max(pickles) < 1000


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dst", [None, 0])
def test_sizes_that_jump_between_calls_and_ranks(dst, ranks):
    def data(call, own):
        size = [0, 1, 700, 30_000, 40_000, 700_000][(call * (own + 1) + own) % 6]
        values = torch.arange(size) + own
        frozen = values.numpy().copy()
        frozen.flags.writeable = False
        return values, ["y" * size], frozen, values[:3]

    for call in range(12):
        got = gather(data(call, rank()), dst=dst)
        if dst not in (None, rank()):
            assert got is None
            continue
        values, text, frozen, few = zip(*(data(call, own) for own in range(ranks)), strict=True)
        assert got[0].equal(torch.cat(values)) and got[3].equal(torch.cat(few))
        assert got[1] == [row for (row,) in text]
        assert np.array_equal(got[2], np.concatenate(frozen))


def watch_sends():
    """From now on, the list holds the size of each block that this rank sends point to point."""
    world, sizes = gatherlib.init(), []
    transfer = world.transfer

    def watched(sends, *others):
        sizes.extend(len(block) for _, block in sends)
        transfer(sends, *others)

    world.transfer = watched
    return sizes


@pytest.mark.ranks(2)
def test_the_staging_limit_bounds_each_message(monkeypatch):
    monkeypatch.setenv("GATHERLIB_STAGING_BYTES", "40000")
    settings.staging_bytes.cache_clear()
    sent = watch_sends()
    assert (
        collected(numbers(200, 1), lambda b: b.numpy().repeat(100)) == np.arange(200).repeat(100)
    ).all()
    assert sum(sent) == 80_000 and max(sent) <= 20_000
    monkeypatch.setenv("GATHERLIB_STAGING_BYTES", str(40000 + rank()))
    settings.staging_bytes.cache_clear()
    with refused("different options.*STAGING_BYTES=40000.*40001"):
        gather(1)


@pytest.mark.ranks(3)
def test_many_small_batches_travel_in_bundles():
    def rows(batch):
        return batch[:, None].expand(-1, 2000), Rows(batch)

    sent = watch_sends()
    dense, singles = collected(numbers(2000, 3), rows)
    assert 2 <= len(sent) <= 14, "222 batches, 10.7 MB, go to each of two peers"
    assert dense.equal(torch.arange(2000)[:, None].expand(-1, 2000))
    assert_same(singles, list(torch.arange(2000)))


@pytest.mark.ranks(2)
def test_a_timeout_is_an_error_and_later_calls_fail_at_once():
    with refused("positive number of seconds"):
        gather(1, timeout=-rank() or None)
    if rank() == 0:
        with refused("timeout"):
            gather(1, timeout=0.2)
        started = time.monotonic()
        with refused("failed earlier"):
            gather(1)
        assert time.monotonic() - started < 5


@pytest.mark.ranks(1, 2)
def test_init_adopts_the_group_and_is_safe_to_call_twice(ranks):
    world = gatherlib.init()
    assert world is gatherlib.init()
    assert (world.size, world.device.type) == (ranks, "cpu")
    assert world.rank == (dist.get_rank() if ranks > 1 else 0)
    assert gather(world.rank, group=world) == list(range(ranks))


@pytest.mark.ranks(1)
def test_a_half_set_launcher_is_not_taken_for_one_process(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with refused("variables are incomplete"):
        gatherlib.init()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy])
def test_large_ragged_rows_are_spread_in_place(convert):
    def rows(own):
        return torch.arange(3000 * (900 + own)).view(3000, -1)

    data = convert(rows(rank()))
    tracemalloc.start()  # It sees NumPy's memory, which holds the result and any scratch space.
    got = torch.as_tensor(gather(data, pad_value=-1))
    assert got.nbytes <= tracemalloc.get_traced_memory()[1] < 1.25 * got.nbytes
    assert got.equal(torch.cat([torch.nn.functional.pad(rows(0), (0, 1), value=-1), rows(1)]))


@pytest.mark.ranks(6)
def test_one_ranks_large_data_is_relayed_to_all(ranks):
    sent = watch_sends()
    for sender in (0, 4):
        sent.clear()
        data = Rows(torch.arange(900_000).split(7000)) if rank() == sender else ["small"]
        got = [row for row in gather(data) if isinstance(row, torch.Tensor)]
        assert torch.cat(got).equal(torch.arange(900_000))
        assert sum(sent) < 2.1 * 8 * 900_000, "sent directly, it would be five copies"


class Counting(gatherlib.Group):
    """Rank 0 of a large group whose other ranks do as `others` does. It counts what it moves."""

    backend = "counting"

    def __init__(self, size, others=None):
        super().__init__(0, size)
        self.others, self.messages, self.bytes = others, 0, 0

    def all_gather(self, frame, timeout):
        self.frame = frame
        self.messages += 2 * (self.size - 1)
        self.bytes += 2 * (self.size - 1) * len(frame)
        theirs = (self.others or self).frame[: len(frame)].ljust(len(frame), b"\0")
        return frame + theirs * (self.size - 1)

    def transfer(self, sends, receives, timeout):
        self.messages += len(sends) + len(receives)
        self.bytes += sum(len(block) for _, block in (*sends, *receives))


@pytest.mark.parametrize("elements", [1, 100_000])
@pytest.mark.parametrize("dst", [None, 0, 1])
def test_a_ranks_cost_grows_no_faster_than_the_ranks(elements, dst):
    for size in (16, 128, 1024):
        group = Counting(size)
        gather(torch.ones(elements), group=group, dst=dst)
        assert group.messages <= 6 * size and group.bytes <= 2 * size * (4 * elements + 8192)


def test_a_lone_sender_sends_its_data_twice_at_most():
    idle = Counting(1024)
    gather(torch.ones(0), group=idle)
    sender = Counting(1024, others=idle)
    gather(torch.ones(10_000_000), group=sender)
    assert sender.bytes <= 2 * 40_000_000 + 2 * 1024 * 4096
