"""Any loader gives the rows of one process."""

import collections
import copy
import dataclasses
import itertools
import logging
import os
import random
import threading
import warnings

import datasets
import pandas
import pytest
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from torch.utils import _pytree as pytree
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SubsetRandomSampler,
    random_split,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import gatherlib
from gatherlib import count_batches, gather_for_metrics, prepare
from gatherlib.loading.sources import indexed

from loaders import LOADERS, refilling
from ranks import everyones, rank, refused
from samples import Drawn, Growing, Mapped, SizedStream, Stream, collected, flat, gathered, numbers


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", LOADERS)
def test_same_rows_as_one_process(name):
    want = flat(LOADERS[name]())
    loader = prepare(LOADERS[name]())
    assert gathered(loader) == want
    assert flat([collected(loader)]) == want
    assert len(set(everyones(sum(1 for _ in loader)))) == 1


@pytest.mark.ranks(1, 2)
def test_random_subset_gives_exactly_its_samples():
    chosen = list(range(0, 30, 3))
    loader = DataLoader(range(100), batch_size=4, sampler=SubsetRandomSampler(chosen))
    assert sorted(gathered(prepare(loader))) == chosen


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("on_own_sampler", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_the_epoch_changes_only_when_set(on_own_sampler, persistent, ranks):
    sampler = Growing()
    batches = BatchSampler(sampler, 2, drop_last=False)
    workers = {"num_workers": 1, "persistent_workers": True} if persistent else {}
    loader = prepare(DataLoader(range(20), batch_sampler=batches, **workers))
    for epoch, remainder in [(0, 1), (1, 2), (2, {1: 1, 2: 3}[ranks])]:
        (sampler if on_own_sampler else loader).set_epoch(epoch)
        assert loader.remainder == remainder
        assert len(loader) == -(-len(batches) // ranks)
        assert gathered(loader) == gathered(loader) == list(range(5 + epoch))
        assert sampler.epoch == epoch


@pytest.mark.ranks(2)
def test_set_epoch_reaches_a_stream():
    class Epochs(Stream):
        def set_epoch(self, epoch):
            self.items = range(epoch)

    loader = prepare(DataLoader(Epochs([]), batch_size=2))
    loader.set_epoch(5)
    assert gathered(loader) == list(range(5))


@pytest.mark.ranks(2)
def test_step_describes_the_batch():
    loader = numbers(5, 2)
    with refused("has not yielded"):
        _ = loader.step
    steps = [(batch.tolist(), loader.step, loader.remainder) for batch in loader]
    seen = [(b, s.number, s.place, s.rows, s.size, s.filler, s.last, r) for b, s, r in steps]
    assert everyones(seen) == [
        [([0, 1], 0, 0, 2, 2, False, False, 1), ([4], 1, 2, 1, 1, False, True, 1)],
        [([2, 3], 0, 1, 2, 2, False, False, 1), ([4], 1, 3, 0, 1, True, True, 1)],
    ]
    with pytest.raises(AttributeError):
        loader.step.rows = 9


@pytest.mark.ranks(2)
def test_length_and_remainder_exist_where_they_can():
    assert (len(numbers(16, 4)), numbers(16, 4).remainder, numbers(0, 4).remainder) == (2, 8, 0)
    assert len(prepare(DataLoader(SizedStream(range(9)), batch_size=2))) == 3
    stream = prepare(DataLoader(Stream(range(9)), batch_size=2))
    with pytest.raises(TypeError):
        len(stream)
    assert stream and stream.remainder is None
    assert len(list(stream)) == 3
    assert stream.remainder == 1


@pytest.mark.ranks(2)
def test_settings_carry_over_and_the_loader_is_left_alone():
    def collate(samples):
        return [(sample, os.environ["GREETING"]) for sample in samples]

    def greet(worker):
        os.environ["GREETING"] = "hello"

    options = {"collate_fn": collate, "worker_init_fn": greet, "in_order": False}
    original = DataLoader(range(9), batch_size=2, num_workers=2, prefetch_factor=3, **options)
    before = dict(vars(original))
    loader = prepare(original)
    assert gathered(loader) == [(sample, "hello") for sample in range(9)]
    assert (len(loader), loader.batch_size, loader.dataset) == (3, 2, range(9))
    assert vars(original) == before
    assert len(list(original)) == 5


@pytest.mark.ranks(2)
@pytest.mark.parametrize("data", [range(4), Stream(range(4))])
def test_pin_memory_carries_over(data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (batch,) = prepare(DataLoader(data, batch_size=2, pin_memory=True))
    # With no accelerator, torch shows that it was asked to pin by saying that it cannot.
    assert batch.is_pinned() or any("pin_memory" in str(warning.message) for warning in caught)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("even_steps", [True, False])
def test_a_rank_loads_only_its_own_samples(even_steps):
    loaded = []

    class Watched(list):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    loader = prepare(DataLoader(Watched(range(5)), batch_size=2), even_steps=even_steps)
    list(loader)  # The first pass also loads some samples to compare them.
    loaded.clear()
    list(loader)
    assert everyones(loaded) == [[0, 1, 4], [2, 3, 4] if even_steps else [2, 3]]


@pytest.mark.ranks(2)
def test_preparing_twice_does_not_split_twice():
    once = numbers(11, 2)
    assert prepare(once) is once
    padded = prepare(once, even_batches=True)
    assert padded.even_batches and gathered(padded) == list(range(11))


@pytest.mark.ranks(1, 2)
def test_an_endless_sampler_is_drawn_as_it_goes(monkeypatch):
    monkeypatch.setattr(indexed, "_AHEAD_WITHOUT_LENGTH", 50)
    endless = Drawn(lambda: (random.randrange(9) for _ in itertools.count()))
    original = DataLoader(range(9), batch_size=2, sampler=endless)
    got = flat(gather_for_metrics(batch) for batch in itertools.islice(prepare(original), 40))
    random.seed(0)
    assert got == flat(itertools.islice(original, len(got) // 2))


@pytest.mark.ranks(2)
def test_two_passes_at_once():
    loader = numbers(11, 2)
    got = []
    for batch in loader:
        got += gather_for_metrics(batch).tolist()
        assert gathered(loader) == list(range(11))
    assert got == list(range(11))

    loader = prepare(DataLoader(range(11), num_workers=1, persistent_workers=True))
    with refused("persistent workers"):
        for _ in loader:
            list(loader)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_distributed_sampler_is_not_split_twice(shuffle, drop_last, sharded, ranks):
    def loader_for(replicas, own):
        sampler = DistributedSampler(range(11), replicas, own, shuffle, drop_last=drop_last)
        return DataLoader(range(11), batch_sampler=BatchSampler(sampler, 2, False)), sampler

    (original, sampler), (alone, alones_sampler) = loader_for(ranks, rank()), loader_for(1, 0)
    loader = prepare(original, sharded=sharded)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        alones_sampler.set_epoch(epoch)
        assert gathered(loader) == flat(alone)
    assert len(loader) == 6 // ranks
    assert (sampler.num_replicas, sampler.rank) == (ranks, rank())


@pytest.mark.ranks(2)
def test_distributed_samplers_that_cannot_be_undone_are_refused():
    class Repeating(DistributedSampler):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.num_samples *= 3

        def __iter__(self):
            return iter([0] * self.num_samples)

    with refused("num_replicas=1"):
        prepare(DataLoader(range(9), sampler=Repeating(range(9))))
    with refused("4 ways.*2 ranks"):
        prepare(DataLoader(range(9), sampler=DistributedSampler(range(9), 4, 0)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(10), sampler=range(rank(), 10, 2)),
        lambda: DataLoader(range(10 + rank()), batch_size=4, drop_last=True),
        lambda: DataLoader(range(rank())),
        lambda: DataLoader(range(8), batch_size=2 + rank()),
        lambda: DataLoader(Stream(range(rank(), 10, 2)), batch_size=2),
        lambda: DataLoader(Stream(range(rank()))),
        lambda: DataLoader(random_split(range(20), [12, 8])[1]),
        lambda: [pandas.DataFrame({"x": [rank()]})],
        lambda: [collections.deque([rank()])],
        lambda: DataLoader(Stream(range(8 + rank())), batch_size=2),
        lambda: DataLoader(Stream([*range(8), f"late {rank()}"]), collate_fn=list),
    ],
)
def test_ranks_with_different_data_are_sent_to_sharded(make):
    with refused("different batches.*sharded=True"):
        gathered(prepare(make()))


@pytest.mark.ranks(2)
def test_a_collector_notices_streams_that_part_late():
    with refused("sharded=True"):
        collected(prepare(DataLoader(Stream([*range(8), 8 + rank()]))))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", [Stream, SizedStream, list])
@pytest.mark.parametrize("lengths", [(10, 15, 3), (0, 4, 0), (0, 0, 0), (2, 2, 2)])
def test_sharded_parts_of_any_length(kind, lengths):
    parts = [DataLoader(kind(range(100 * r, 100 * r + n)), 2) for r, n in enumerate(lengths)]
    steps = list(itertools.zip_longest(*parts, fillvalue=[]))
    want = flat(batch for step in steps for batch in step)
    loader = prepare(parts[rank()], sharded=True)
    if kind is not Stream:
        assert len(loader) == len(steps)
    assert gathered(loader) == flat([collected(loader)]) == want
    assert len(list(loader)) == len(steps)
    assert loader.remainder == (len(flat(steps[-1])) if steps else 0)
    assert flat([collected(prepare(loader, even_steps=False))]) == want


@pytest.mark.ranks(3)
def test_a_filler_is_whole_even_if_the_loop_changes_its_batches():
    samples = [{"x": 1, "label": 10 * rank() + i} for i in range([0, 1, 4][rank()])]
    loader = prepare(DataLoader(Stream(samples)), sharded=True)
    assert gathered(loader, lambda batch: batch.pop("label")) == [10, 20, 21, 22, 23]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("data", [range(13), Stream(range(13))])
def test_even_batches_pads_to_the_batch_size(data):
    loader = prepare(DataLoader(data, batch_size=4), even_batches=True)
    assert loader.even_batches
    assert {len(batch) for batch in loader} == {4}
    assert gathered(loader) == collected(loader).tolist() == list(range(13))
    assert gathered(loader, lambda batch: list(map(str, batch.tolist())))[-2:] == ["11", "12"]
    assert gather_for_metrics(torch.cat(list(loader))).tolist() == list(range(13))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("payload", [torch.sum, lambda b: b.repeat(2), lambda b: ["one"]])
def test_even_batches_refuses_other_data_at_the_first_step(payload):
    loader = numbers(21, 4, even_batches=True)
    for use in (gathered, collected):
        with refused("one row per sample"):
            use(loader, payload)
        assert loader.step.number == 0


@pytest.mark.ranks(2)
def test_even_batches_turns_off_without_a_batch_size(caplog):
    with caplog.at_level(logging.INFO):
        loader = prepare(LOADERS["no batch size"](), even_batches=True)
        assert gathered(loader) == list(range(6))
    assert loader.even_batches is False
    assert everyones(len(list(loader))) == [2, 2]
    assert everyones(sum("even_batches" in line for line in caplog.messages)) == [1, 0]


@pytest.mark.ranks(3)
def test_without_even_steps_no_filler_runs():
    loader = numbers(7, 2, even_steps=False)
    assert everyones((len(loader), len(list(loader)))) == [(2, 2), (1, 1), (1, 1)]
    assert collected(loader).tolist() == list(range(7))
    assert gather_for_metrics(torch.cat(list(loader))).tolist() == list(range(7))
    with refused("even_steps=False.*Collector"):
        gathered(loader)
    assert gathered(numbers(12, 2, even_steps=False)) == list(range(12))


@pytest.mark.ranks(4)
def test_subgroups_are_dealt_apart():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    samples = 11 + rank() % 2
    loader = numbers(samples, 2, group=groups[rank() % 2])
    assert gathered(loader) == list(range(samples))
    large = gatherlib.gather(torch.full((99_999,), rank()), group=groups[rank() % 2], dst=1)
    assert large is None if rank() < 2 else large.unique().tolist() == [rank() - 2, rank()]
    with refused("not in that group"):
        numbers(3, 1, group=groups[1 - rank() % 2])


def test_what_is_no_loader_is_refused():
    with refused("needs a DataLoader"):
        prepare(7)
    with refused("`group` must be"):
        prepare(DataLoader(range(3)), group="world")
    with refused("that `gatherlib.prepare` returned"):
        gatherlib.Collector(DataLoader(range(3)))


@pytest.mark.ranks(1, 2)
def test_a_generator_that_refills_its_batch():
    assert gathered(prepare(refilling([]))) == list(range(14))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda name, ids: (name, ids),
        collections.namedtuple("Named", "name ids"),
        dataclasses.make_dataclass("Frozen", ["name", "ids"], frozen=True),
    ],
)
def test_a_refilled_tensor_inside_a_batch(wrap):
    loader = prepare(wrap("name", ids) for ids in refilling(torch.zeros(2)))
    got = gathered(loader, lambda batch: batch[1] if isinstance(batch, tuple) else batch.ids)
    assert got == list(range(14))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("data", [range(6), Stream(range(6))])
def test_even_batches_with_a_collate_fn_that_sorts(data):
    original = DataLoader(data, 4, collate_fn=lambda rows: torch.tensor(sorted(rows)[::-1]))
    loader = prepare(original, even_batches=True)
    assert gathered(loader) == [3, 2, 1, 0, 5, 4] and {len(batch) for batch in loader} == {4}
    original = DataLoader(data, 4, collate_fn=lambda rows: (torch.tensor(rows), len(rows)))
    loader = prepare(original, even_batches=True)
    assert gathered(loader, lambda batch: batch[0][: batch[1]]) == list(range(6))


@pytest.mark.ranks(1, 2)
def test_a_wrapper_around_a_prepared_loader_is_not_dealt_again():
    for sharded in (False, True):
        with refused("wraps a prepared one"):
            list(prepare((batch for batch in numbers(5, 2)), sharded=sharded))


@pytest.mark.ranks(2)
def test_a_counted_loop_without_fillers():
    loader = numbers(5, 2, even_steps=False)
    results, batches = gatherlib.Collector(loader), iter(loader)
    for _ in range(len(loader)):
        results.add(next(batches))
    assert results.gather().tolist() == list(range(5))


def test_a_sampler_that_cannot_be_copied_has_its_remainder_later():
    sampler = Growing()
    sampler.lock = threading.Lock()
    assert prepare(DataLoader(range(9), 2, sampler=sampler)).remainder == 1
    sampler.source = (index for index in range(9))
    loader = prepare(DataLoader(range(9), 2, sampler=sampler))
    assert loader.remainder is None
    assert {loader.remainder for _ in loader} == {1}


@pytest.mark.ranks(2)
def test_a_stream_split_by_its_files_is_read_once():
    read = []
    stream = datasets.Dataset.from_dict({"id": range(14)}).to_iterable_dataset(num_shards=4)
    own = split_dataset_by_node(stream.map(lambda row: read.append(row["id"]) or {}), rank(), 2)
    loader = prepare(DataLoader(own, 2), sharded=True)
    assert sorted(collected(loader)["id"].tolist()) == sorted(flat(everyones(read))) == [*range(14)]


@pytest.mark.ranks(2)
def test_the_length_of_sharded_data_follows_the_epoch():
    loader = prepare(DataLoader(range(rank(), 18, 2), sampler=Growing()), sharded=True)
    loader.set_epoch(2)
    assert len(loader) == len(list(loader)) == 7


def skipping_errors(loader):
    batches = iter(loader)
    while True:
        try:
            yield next(batches)
        except ZeroDivisionError:
            continue
        except StopIteration:
            return


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("bad", [0, 5, 12])
def test_the_iterator_goes_on_after_a_sample_that_raised(bad, workers):
    original = DataLoader(Mapped(range(13), lambda i: i + 0 // (i - bad)), 2, num_workers=workers)
    loader = prepare(original)
    results = gatherlib.Collector(loader)
    for batch in skipping_errors(loader):
        results.add(batch)
    assert results.gather().tolist() == flat(skipping_errors(original))


def test_a_stream_that_raised_does_not_just_end():
    with refused("cannot go on after ZeroDivisionError"):
        list(skipping_errors(prepare([6 // (3 - i)] for i in range(9))))


def test_a_step_is_left_whole_by_code_that_walks_through_a_batch():
    loader = numbers(3, 2)
    for batch in loader:
        moved = pytree.tree_map(lambda x: x, (batch, loader.step))
        assert moved[1] is copy.deepcopy(loader.step) is loader.step
        assert not isinstance(loader.step, tuple) and not dataclasses.is_dataclass(loader.step)
    assert repr(loader.step) == "Step(number=1, place=1, rows=1, size=1, filler=False, last=True)"


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"num_workers": 1}])
def test_a_stateful_loader_resumes_after_the_latest_round(options):
    loader = prepare(StatefulDataLoader(range(23), 2, **options))
    got = gathered(itertools.islice(loader, 2))
    state, loader = loader.state_dict(), prepare(StatefulDataLoader(range(23), 2, **options))
    loader.load_state_dict(state)
    assert sorted(got + gathered(loader)) == list(range(23))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("wrap", [iter, lambda batches: (batch for batch in batches)])
def test_a_plain_iterator_goes_on_after_a_break(wrap):
    loader = prepare(wrap(DataLoader(range(23), 2)))
    parts = [gathered(itertools.islice(loader, stop)) for stop in (1, 2, None)]
    assert flat(parts) == list(range(23))


@pytest.mark.ranks(1, 2)
def test_a_refilled_object_of_the_users_own_class():
    class Holder:
        pass

    def refill(holder):
        for holder.ids in refilling(torch.zeros(2)):
            yield holder

    assert gathered(prepare(refill(Holder())), lambda batch: batch.ids) == list(range(14))


def test_a_sorting_collate_fn_that_cannot_be_padded_is_refused():
    def collate(rows):
        return torch.tensor(sorted(rows)), len(rows)

    with refused("does not keep the samples in order"):
        list(prepare(DataLoader(range(6), 4, collate_fn=collate), even_batches=True))


def test_a_loader_whose_length_raises_before_it_is_read():  # Lightning 10373
    class Combined(Stream):
        def __len__(self):
            raise RuntimeError("Please call `iter` first.")

    loader = prepare(Combined([[1], [2]]))
    assert list(loader) == [[1], [2]]


@pytest.mark.ranks(1, 2)
def test_a_sampler_that_is_its_own_iterator_and_starts_again_at_each_iter():
    class Restarting:
        def __iter__(self):
            self.rest = iter([[0, 1], [2], [3, 4]])
            return self

        def __next__(self):
            return next(self.rest)

    assert gathered(prepare(DataLoader(range(5), batch_sampler=Restarting()))) == list(range(5))


@pytest.mark.parametrize("name", LOADERS)
def test_the_count_is_that_of_the_plain_loader_before_and_after_a_pass(name):
    original = LOADERS[name]()
    before = count_batches(original)
    assert before == sum(1 for _ in original) == count_batches(original)


@pytest.mark.ranks(2)
def test_the_remainder_of_a_sampler_that_is_its_own_iterator():
    assert prepare(LOADERS["rewinding sampler"]()).remainder == 1
