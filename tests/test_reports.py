"""Faults that users of other libraries have reported, each with the right result."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from gatherlib import Mean, gather, gather_for_metrics, prepare

from ranks import everyones, rank
from samples import Stream, assert_same, collected, gathered, numbers

pytestmark = [pytest.mark.slow, pytest.mark.ranks(2)]


def with_a_collective(batch):
    """A forward pass that needs every rank, as under SyncBatchNorm, FSDP or ZeRO-3."""
    dist.all_reduce(torch.ones(1))
    return batch


def test_streams_of_unequal_size_finish():  # Lightning 20404
    own = [range(10), range(10, 25)][rank()]
    assert sorted(gathered(prepare(DataLoader(Stream(own), 5), sharded=True))) == list(range(25))


def test_a_model_with_collectives_never_waits_alone():  # PyTorch 38174, DeepSpeed 4910
    assert collected(numbers(3, 1), with_a_collective).tolist() == [0, 1, 2]
    loader = prepare(DataLoader([[0], [1, 2]][rank()]), sharded=True)
    assert gathered(loader, with_a_collective) == [0, 1, 2]


def test_a_stream_split_by_node_marks_its_filler():  # datasets 6623
    loader = prepare(DataLoader(Stream(range(rank(), 5, 2))), sharded=True)
    assert everyones([loader.step.filler for _ in loader]) == [[False] * 3, [False, False, True]]
    assert gathered(loader) == list(range(5))


def test_several_requests_per_document():  # lm-evaluation-harness 951
    def score(batch):
        return torch.stack([with_a_collective(batch * 10 + choice) for choice in range(2)], 1)

    assert collected(numbers(3, 1), score).tolist() == [[0, 1], [10, 11], [20, 21]]


def test_a_samplers_padding_does_not_shift_accuracy():  # PyTorch 25162
    loader = prepare(DataLoader(range(3), sampler=DistributedSampler(range(3), shuffle=False)))
    assert gathered(loader, lambda batch: batch == 0) == [True, False, False]


def test_each_video_is_predicted_once():  # Lightning 4732
    sampler = DistributedSampler(range(499), shuffle=False)
    loader = prepare(DataLoader(range(499), 8, sampler=sampler))
    records = collected(loader, lambda batch: [(i, i / 2) for i in batch.tolist()])
    assert records == [(i, i / 2) for i in range(499)]


@pytest.mark.ranks(3)
def test_filler_rows_are_not_handed_back():  # Accelerate 350
    assert gathered(numbers(22, 8, even_batches=True)) == list(range(22))


def test_a_streamed_set_does_not_grow():  # Accelerate 3013
    assert gathered(prepare(DataLoader(Stream(range(408)), 8))) == list(range(408))


def test_a_pair_of_text_lists_stays_a_pair():  # Accelerate 2537
    got = gather(([["a", "b"], ["c", "d"]][rank()], [["A", "B"], ["C", "D"]][rank()]))
    assert got == (list("abcd"), list("ABCD"))


def test_every_box_is_kept():  # Accelerate 684
    def detect(batch):
        return [{"boxes": torch.ones(i, 4)} for i in batch.tolist()]

    assert_same(gathered(numbers(3, 1), detect), detect(torch.arange(3)))


def test_ranks_may_hold_different_counts():  # Ignite 1569
    assert gather(torch.arange(9).split(5)[rank()]).tolist() == list(range(9))


def test_an_evaluation_does_not_trim_later_training_steps():  # Accelerate 960
    valid = numbers(3, 2)
    for number, batch in enumerate(numbers(16, 2)):
        if number == 1:
            assert gathered(valid) == [0, 1, 2]
        assert len(gather_for_metrics(batch)) == 4


@pytest.mark.ranks(4)
def test_the_last_item_survives_interleaving():  # MMDetection 3957
    assert collected(numbers(13, 1, even_steps=False)).tolist() == list(range(13))


def test_counts_are_not_averaged():  # Lightning 21859
    loader = numbers(3, 2)
    mean = Mean(loader)
    for batch in loader:
        mean.add(float(len(batch)), len(batch))
    assert mean.compute() == 1.0
