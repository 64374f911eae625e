"""Evaluation through the drop-in, beside Accelerate itself."""

import inspect
import itertools
import pickle

import accelerate
import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import BatchSampler, DataLoader

import gatherlib
from gatherlib.integrations.accelerate import (
    Accelerator,
    DataLoaderConfiguration,
    skip_first_batches,
)

from loaders import LOADERS
from ranks import everyones, rank, refused
from samples import Growing, SizedStream, Stream, collected, flat, gathered

pytestmark = [pytest.mark.slow, pytest.mark.ranks(2)]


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
    for name in sorted(LOADERS.keys() - {"list of batches"}):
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
        theirs = stock(**options).prepare(original)
        assert (len(loader), len(rows(loader))) == (len(theirs), len(rows(theirs)))
        assert epoch(accelerator, loader) == list(range(samples))
        assert sum(epoch(accelerator, loader, torch.sum)) == sum(range(samples))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("kind", [list, Stream])
def test_an_explicit_even_batches_gives_equal_batches_and_exact_rows(split, dispatch, kind, ranks):
    accelerator = ours(even_batches=True, split_batches=split, dispatch_batches=dispatch)
    for samples, drop_last in itertools.product((6, 7, 13, 18, 25), (False, True)):
        original = DataLoader(kind(range(samples)), 6, drop_last=drop_last)
        loader = accelerator.prepare(original)
        assert set(map(len, loader)) == {6 // ranks if split else 6}
        assert epoch(accelerator, loader) == flat(original)


def test_without_even_batches_a_collector_is_exact_and_gathers_are_refused():
    accelerator = ours(even_batches=False)
    loader = accelerator.prepare(DataLoader(range(5), 2))
    assert collected(loader).tolist() == list(range(5)) and everyones(len(rows(loader))) == [2, 1]
    with refused("fewer steps"):
        epoch(accelerator, loader)


def test_accelerates_own_configuration_refuses_a_sum_and_names_the_import():
    accelerator = Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration())
    loader = accelerator.prepare(DataLoader(range(11), 2))
    with refused("one row per sample.*import that from `gatherlib.integrations.accelerate`"):
        epoch(accelerator, loader, torch.sum)
    assert loader.step.number == 0


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("samples", [5, 9, 13])
def test_gather_and_reduce_drop_the_filler_too(samples):
    accelerator, got, total = ours(), [], 0
    for batch in accelerator.prepare(DataLoader(torch.arange(samples)[:, None], 4)):
        padded = accelerator.pad_across_processes(batch)
        ids, squeezed = accelerator.gather([padded, batch.squeeze()])
        assert ids[:, 0].equal(squeezed)
        got, total = got + squeezed.tolist(), total + accelerator.reduce(batch.sum(), "sum")
    assert (got, total) == (list(range(samples)), sum(range(samples)))


def test_a_batch_of_one_gets_its_squeezed_dimension_back():
    accelerator = ours()
    loader = accelerator.prepare(DataLoader(torch.ones(9, 3), 4))
    assert torch.cat([accelerator.gather(batch.squeeze()) for batch in loader]).shape == (9, 3)


@pytest.mark.parametrize("call", ["reduce", "gather", "gather_for_metrics"])
def test_a_total_is_refused_with_the_line_that_makes_it_exact(call):
    accelerator = ours()
    combine, loader = getattr(accelerator, call), accelerator.prepare(DataLoader(range(11), 4))
    total = sum(batch.sum() for batch in loader)
    with refused("had a filler.*`if loader.step.filler: continue`"):
        combine(total)
    assert not accelerator.check_trigger()
    kept = [batch for batch in loader if not loader.step.filler]
    assert combine(sum(map(torch.sum, kept))).sum() == 55
    assert accelerator.gather(torch.cat(kept)).tolist() == list(range(11))
    assert combine(sum(map(torch.sum, accelerator.prepare(DataLoader(range(13), 4))))).sum() == 78


def test_data_of_no_loader_is_not_cut_as_an_earlier_passs():
    accelerator = ours()
    epoch(accelerator, accelerator.prepare(DataLoader(range(4), 4)))
    with refused("as long as the pass.*gatherlib.gather"):
        accelerator.gather_for_metrics(torch.arange(4))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("items", [1, 5, 6])
def test_the_padding_of_split_between_processes_is_removed(items):
    accelerator = ours()
    epoch(accelerator, accelerator.prepare(DataLoader(range(3), 2)))
    with accelerator.split_between_processes(list(range(items)), apply_padding=True) as part:
        assert accelerator.gather(torch.tensor(part)).tolist() == list(range(items))
    assert accelerator.gather_for_metrics(list(map(str, part))) == list(map(str, range(items)))
    if items < 6:
        with refused("Leave `apply_padding` out"):
            accelerator.gather_for_metrics(part * 2)


def test_one_rank_may_look_at_an_evaluation_loader():
    accelerator = ours()
    loader = accelerator.prepare(DataLoader(range(9), 2))
    if rank() == 0:
        assert next(iter(loader)).tolist() == [0, 1] and len(list(loader)) == 3
    assert accelerator.gather(torch.ones(1)).tolist() == [1, 1]
    assert epoch(accelerator, loader) == list(range(9))


def test_zipped_loaders_are_accepted_while_their_padding_is_the_same():
    accelerator = ours()
    left, right, longer = accelerator.prepare(*(DataLoader(range(n), 2) for n in (9, 10, 12)))
    assert epoch(accelerator, (a for a, _ in zip(left, right, strict=True))) == list(range(9))
    with refused("side by side"):
        epoch(accelerator, (a for a, _ in zip(left, longer, strict=True)))


@pytest.mark.parametrize("use", [epoch, lambda _, loader: collected(loader)])
def test_the_ranks_data_is_compared(use):
    accelerator = ours()
    with refused("different data of one length"):
        use(accelerator, accelerator.prepare(DataLoader(range(9)[:: 1 - 2 * rank()], 2)))


@pytest.mark.parametrize("dispatch", [None, False])
def test_a_stream_that_is_split_by_node_is_refused_until_it_is_said_to_be_sharded(dispatch):
    stream = datasets.Dataset.from_dict({"id": range(10)}).to_iterable_dataset(num_shards=4)
    accelerator = ours(dispatch_batches=dispatch)
    own = DataLoader(split_dataset_by_node(stream, rank(), 2), 2)
    with refused("sharded=True"):
        list(accelerator.prepare(own))
    loader = accelerator.prepare(gatherlib.prepare(own, sharded=True))
    assert sorted(epoch(accelerator, loader, lambda batch: batch["id"])) == list(range(10))


def test_a_loader_that_is_no_dataloader_is_counted_once():
    accelerator = ours()
    assert epoch(accelerator, accelerator.prepare(Stream(torch.arange(7).split(2)))) == [*range(7)]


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
    loader = accelerator.prepare(DataLoader(range(7), 2))
    got = epoch(accelerator, loader, lambda b: [torch.ones(i) for i in b], use_gather_object=True)
    assert list(map(len, got)) == list(range(7))
    assert accelerator.gather_for_metrics(["x"], use_gather_object=True) == ["x", "x"]
    loader = accelerator.prepare(DataLoader(range(5), 2))
    assert accelerator.gather_for_metrics(torch.cat(list(loader))).tolist() == list(range(5))
    with refused("had a filler"):
        epoch(accelerator, list(loader))


def test_a_dispatched_stream_may_have_another_order_on_each_rank():
    accelerator = ours()
    loader = accelerator.prepare(DataLoader(Stream(range(7)[:: 1 - 2 * rank()]), 2))
    assert epoch(accelerator, loader) == epoch(accelerator, loader) == list(range(7))


def test_only_the_first_rank_reads_a_dispatched_stream():
    accelerator = ours()
    loader = accelerator.prepare(DataLoader(Stream(None if rank() else range(7)), 2))
    assert epoch(accelerator, loader) == list(range(7))


def test_a_hugging_face_stream_keeps_the_order_of_one_process():
    stream = datasets.Dataset.from_dict({"id": range(14)}).to_iterable_dataset(num_shards=3)
    accelerator, original = ours(dispatch_batches=False), DataLoader(stream, 2)
    assert epoch(accelerator, accelerator.prepare(original), lambda b: b["id"]) == list(range(14))
    theirs = gatherlib.prepare(stock(dispatch_batches=False).prepare(original))
    assert sorted(gathered(theirs, lambda batch: batch["id"])) == list(range(14))


def test_the_epoch_advances_by_itself_and_skipping_keeps_it():
    accelerator = ours()
    loader = accelerator.prepare(DataLoader(range(20), 2, sampler=Growing()))
    assert [len(epoch(accelerator, loader)) for _ in range(2)] == [5, 6]
    for skip in (accelerator.skip_first_batches, skip_first_batches):
        rest = skip(loader, 1)
        assert epoch(accelerator, rest) == [4, 5, 6] and len(rest) == 1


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


def test_a_pickled_loader_is_still_exact():
    accelerator = ours()
    loader = pickle.loads(pickle.dumps(accelerator.prepare(DataLoader(range(5), 2))))
    with torch.no_grad():
        assert sum(epoch(accelerator, loader, torch.sum)) == 10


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


def test_a_vector_that_happens_to_be_constant_is_not_cut():
    accelerator = ours()
    loader = accelerator.prepare(DataLoader(range(10), 4))
    assert len(epoch(accelerator, loader, lambda b: torch.arange(4) * (len(b) == 4))) == 12
