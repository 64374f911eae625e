"""The drop-in, beside Accelerate itself."""

import inspect
import itertools
import pickle

import accelerate
import datasets
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

import gatherlib
from gatherlib.integrations.accelerate import (
    Accelerator,
    DataLoaderConfiguration,
    skip_first_batches,
)

from loaders import LOADERS
from ranks import everyones, rank, refused, seed_all
from samples import Growing, SizedStream, Stream, collected, flat, gathered

pytestmark = pytest.mark.ranks(2)


def ours(**options):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))


def stock(**options):
    config = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(cpu=True, dataloader_config=config)


def epoch(accelerator, loader, payload=lambda batch: batch, **options):
    return flat(accelerator.gather_for_metrics(payload(batch), **options) for batch in loader)


def rows(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dispatch", [None, True, False])
def test_by_default_every_loader_is_exact(dispatch):
    accelerator = ours(dispatch_batches=dispatch)
    for name in sorted(LOADERS.keys() - {"own __iter__", "list of batches"}):
        loader = accelerator.prepare(LOADERS[name]())
        assert epoch(accelerator, loader) == flat(LOADERS[name]()), name
        assert flat([collected(loader)]) == flat(LOADERS[name]()), name


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("kind", [list, SizedStream])
def test_the_default_has_accelerates_steps_and_exact_sums(split, dispatch, kind):
    options = {"split_batches": split, "dispatch_batches": dispatch}
    for samples in (1, 6, 7, 13, 18, 25):
        original = DataLoader(kind(range(samples)), 6)
        accelerator = ours(**options)
        loader = accelerator.prepare(original)
        assert len(loader) == len(list(loader)) == len(list(stock(**options).prepare(original)))
        assert epoch(accelerator, loader) == list(range(samples))
        assert sum(epoch(accelerator, loader, torch.sum)) == sum(range(samples))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("even", [True, False])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("kind", [list, Stream])
def test_an_explicit_even_batches_keeps_accelerates_batches(even, split, dispatch, kind, ranks):
    options = {"even_batches": even, "split_batches": split, "dispatch_batches": dispatch}
    for samples, drop_last in itertools.product((6, 7, 13, 18, 25, 36), (False, True)):
        if dispatch and drop_last and samples < 6 * ranks:
            continue  # Accelerate itself fails.
        original = DataLoader(kind(range(samples)), 6, drop_last=drop_last)
        accelerator = ours(**options)
        loader = accelerator.prepare(original)
        batches = everyones(rows(loader))
        assert batches == everyones(rows(stock(**options).prepare(original))), (samples, drop_last)
        if kind is list:
            assert len(loader) == len(stock(**options).prepare(original))
        if set(flat(flat(batches))) != set(flat(original)):
            with refused("drops whole batches"):
                collected(loader)
        elif len(set(map(len, batches))) > 1:
            assert collected(loader).tolist() == flat(original)
            for gather in (accelerator.gather, accelerator.gather_for_metrics):
                for batch in itertools.islice(loader, 1):
                    with refused("fewer steps"):
                        gather(batch)
        else:
            assert epoch(accelerator, loader) == flat(original)


@pytest.mark.parametrize("options", [{}, {"use_seedable_sampler": True, "data_seed": 3}])
def test_an_explicit_even_batches_keeps_accelerates_shuffle(options):
    def two_epochs(make):
        seed_all(0)
        loader = make(even_batches=True, **options).prepare(DataLoader(range(11), 2, shuffle=True))
        return rows(loader), rows(loader)

    assert two_epochs(ours) == two_epochs(stock)


def test_padded_batches_refuse_a_sum_at_the_first_step():
    accelerator = ours(even_batches=True)
    loader = accelerator.prepare(DataLoader(range(11), 2))
    with refused("one row per sample"):
        epoch(accelerator, loader, torch.sum)
    assert loader.step.number == 0


def test_gather_copes_with_a_short_last_batch():
    accelerator = Accelerator(cpu=True)
    got = [accelerator.gather([b, b.sum()]) for b in accelerator.prepare(DataLoader(range(7), 2))]
    assert [(type(x), x[0].tolist(), x[1].tolist()) for x in got[1:]] == [(list, [4, 5, 6], [9, 6])]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("options", [{}, {"even_batches": True}])
@pytest.mark.parametrize("samples", [1, 9, 15])
def test_a_repeated_loss_counts_each_sample_once(options, samples):
    accelerator = ours(**options)
    loader = accelerator.prepare(DataLoader(range(samples), 4))
    losses = epoch(accelerator, loader, lambda batch: (batch[0] // 4).float().repeat(4))
    assert losses == [i // 4 for i in range(samples)]


def test_rows_per_token_are_not_taken_for_a_repeated_loss():
    accelerator = ours()
    loader = accelerator.prepare(DataLoader(range(10), 4))
    assert len(epoch(accelerator, loader, lambda batch: torch.ones(2 * len(batch)))) == 20


def test_objects_and_plain_values():
    accelerator = ours()
    assert accelerator.gather_for_metrics(torch.tensor(rank())).tolist() == [0, 1]
    loader = accelerator.prepare(DataLoader(range(5), 2))
    got = epoch(accelerator, loader, lambda b: [torch.ones(i) for i in b], use_gather_object=True)
    assert list(map(len, got)) == list(range(5))
    assert accelerator.gather_for_metrics(torch.tensor([rank()])).tolist() == [0, 1]
    assert accelerator.gather_for_metrics(["x"], use_gather_object=True) == ["x", "x"]
    assert accelerator.gather_for_metrics(torch.cat(list(loader))).tolist() == list(range(5))
    with refused("listed first"):
        epoch(accelerator, list(loader))


def test_only_the_first_rank_reads_a_dispatched_stream():
    accelerator = ours()
    loader = accelerator.prepare(DataLoader(Stream(None if rank() else range(7)), 2))
    assert epoch(accelerator, loader) == list(range(7))


def test_a_hugging_face_stream_is_split_by_its_files():
    stream = datasets.Dataset.from_dict({"id": range(14)}).to_iterable_dataset(num_shards=3)
    accelerator, original = ours(dispatch_batches=False), DataLoader(stream, 2)
    got = epoch(accelerator, accelerator.prepare(original), lambda batch: batch["id"])
    assert sorted(got) == list(range(14))
    theirs = gatherlib.prepare(stock(dispatch_batches=False).prepare(original))
    assert gathered(theirs, lambda batch: batch["id"]) == got


def test_the_epoch_advances_by_itself_and_skipping_keeps_it():
    accelerator = ours()
    loader = accelerator.prepare(DataLoader(range(20), 2, sampler=Growing()))
    assert [len(epoch(accelerator, loader)) for _ in range(2)] == [5, 6]
    for skip in (accelerator.skip_first_batches, skip_first_batches):
        rest = skip(loader, 1)
        assert epoch(accelerator, rest) == [4, 5, 6] and len(rest) == 1
    with refused("accelerator.skip_first_batches"):
        accelerate.skip_first_batches(loader, 1)


@pytest.mark.parametrize("even", [None, False])
def test_gradient_accumulation_syncs_at_the_end(even):
    config = DataLoaderConfiguration(even_batches=even)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4, dataloader_config=config)
    syncs = []
    for _ in accelerator.prepare(DataLoader(range(11), 1)):
        with accelerator.accumulate():
            syncs.append(accelerator.sync_gradients)
    assert syncs == [False, False, False, True, *[False] * (even is None or not rank()), True]
    assert not accelerator.gradient_state.in_dataloader


@pytest.mark.parametrize("stop", [4, 5, 6])
def test_save_state_resumes_a_later_shuffled_epoch(stop, tmp_path):  # Accelerate 2016
    def job(seed):
        accelerator = ours(use_stateful_dataloader=True)
        generator = torch.Generator().manual_seed(seed)
        loader = accelerator.prepare(DataLoader(range(10), 2, shuffle=True, generator=generator))
        return accelerator, loader

    accelerator, loader = job(0)
    whole = []
    for batch in itertools.chain(loader, loader, loader):
        whole.append(accelerator.gather_for_metrics(batch).tolist())
        if len(whole) == stop:
            accelerator.save_state(tmp_path)
            accelerator.wait_for_everyone()
    accelerator, loader = job(1)
    accelerator.load_state(tmp_path)
    rest = [epoch(accelerator, loader) for _ in range(3 - stop // 3)]
    assert flat(rest) == flat(whole[stop:])
    with refused("not of this version"):
        loader.load_state_dict({"_num_yielded": 3})


def test_join_can_override_even_batches():
    accelerator = ours()
    loader = accelerator.prepare(DataLoader(range(3)))
    with pytest.warns(UserWarning), accelerator.join_uneven_inputs([], even_batches=False):
        assert everyones(len(loader)) == [2, 1]
    assert len(pickle.loads(pickle.dumps(loader))) == len(loader) == 2


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "original", [DataLoader(range(11), 2, True), DataLoader(Stream(range(11)), 2)]
)
def test_a_parallelism_config_gathers_over_the_data_parallel_ranks(original, monkeypatch):
    # Accelerate allows it only with GPUs. This lifts that one check.
    monkeypatch.setattr(accelerate.ParallelismConfig, "_validate_accelerator", lambda *_: None)
    config = accelerate.ParallelismConfig(dp_shard_size=2, tp_size=2)
    accelerator = Accelerator(cpu=True, parallelism_config=config)
    loader = accelerator.prepare_data_loader(original)
    assert sorted(epoch(accelerator, loader)) == list(range(11))
    first, second, third, _ = everyones(rows(loader))
    assert first == second != third
    assert len(accelerator.gather(torch.ones(1))) == 2


def test_an_accelerator_that_thinks_it_is_alone_is_refused():
    with refused("2 ranks, but Accelerate sees 1.*cpu=True"):
        Accelerator()
    assert inspect.signature(Accelerator) == inspect.signature(accelerate.Accelerator)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("dispatch", [False, True])
def test_prepare_does_not_split_accelerates_loaders_twice(split, dispatch, ranks):
    options = {"split_batches": split, "dispatch_batches": dispatch}
    originals = [
        DataLoader(range(11), 4, shuffle=True),
        DataLoader(Stream(range(11)), 4),
        DataLoader(range(11), batch_sampler=BatchSampler(range(11), 2, False)),
    ]
    for make, original in itertools.product((stock, ours), originals):
        loader = gatherlib.prepare(make(**options).prepare(original))
        assert sorted(gathered(loader)) == list(range(11))
    if not (split or dispatch):
        rest = accelerate.skip_first_batches(stock(**options).prepare(originals[2]), 1)
        assert gathered(gatherlib.prepare(rest)) == list(range(2 * ranks, 11))


def test_data_of_a_padded_pass_is_not_taken_for_a_plain_value():
    accelerator = ours()
    losses = [batch.float().mean() for batch in accelerator.prepare(DataLoader(range(9), 2))]
    with refused("had padding.*accelerator.gather"):
        accelerator.gather_for_metrics(torch.stack(losses))
    assert accelerator.gather_for_metrics(torch.tensor(rank())).tolist() == [0, 1]
    assert len(list(accelerator.prepare(DataLoader(range(12), 2)))) == 3
    assert len(accelerator.gather_for_metrics(torch.ones(2))) == 4


def test_a_vector_that_happens_to_be_constant_is_not_cut():
    accelerator = ours()
    loader = accelerator.prepare(DataLoader(range(10), 4))
    assert len(epoch(accelerator, loader, lambda b: torch.arange(4) * (len(b) == 4))) == 12
