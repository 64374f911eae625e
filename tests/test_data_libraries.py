"""The recipes of docs/data.md, on the real libraries, and what happens without them."""

import sys
from unittest.mock import Mock

import datasets
import ignite.metrics
import lhotse
import litdata
import monai.data
import monai.metrics
import pytest
import tensordict
import torch
import torchmetrics
import webdataset
from datasets.distributed import split_dataset_by_node
from lhotse.dataset import SimpleCutSampler
from lhotse.testing.dummies import DummyManifest
from litdata.streaming import Cache
from torch.utils.data import DataLoader

from gatherlib import Rows, gather, prepare
from gatherlib.integrations.accelerate import Accelerator

from ranks import rank, refused, run_on_ranks
from samples import collected, flat, gathered

# These parts of Mosaic need torchvision, which does not load beside a CPU build of torch.
sys.modules.update({f"streaming.{part}": Mock() for part in ("multimodal", "text", "vision")})
import streaming  # noqa: E402

pytestmark = pytest.mark.slow


def ids(loader, **options):
    return sorted(gathered(prepare(loader, **options), lambda batch: batch["id"]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("files", [1, 3, 4])
def test_a_hugging_face_stream(files):
    stream = datasets.Dataset.from_dict({"id": range(11)}).to_iterable_dataset(num_shards=files)
    own = split_dataset_by_node(stream, rank(), 2)
    assert ids(DataLoader(stream, 2)) == ids(DataLoader(own, 2), sharded=True) == list(range(11))
    with refused("different batches.*sharded=True"):
        ids(DataLoader(own, 2))


def test_webdataset(tmp_path):
    with webdataset.ShardWriter(f"{tmp_path}/%d.tar", maxcount=3, verbose=0) as writer:
        for index in range(7):
            writer.write({"__key__": str(index), "id": index})

    def loader(**options):
        files = sorted(map(str, tmp_path.iterdir()))
        stream = webdataset.WebDataset(files, shardshuffle=False, empty_check=False, **options)
        return webdataset.WebLoader(stream.decode(), batch_size=2)

    def job():
        assert ids(loader(nodesplitter=webdataset.split_by_node), sharded=True) == list(range(7))
        assert ids(loader(nodesplitter=None)) == list(range(7))

    run_on_ranks(2, job)


def test_litdata(tmp_path):
    cache = Cache(str(tmp_path), chunk_size=3)
    for index in range(11):
        cache[index] = {"id": index}
    cache.done()
    cache.merge()

    def job():
        for sharded in (False, True):
            with refused("litdata.*drop_last=False"):
                ids(DataLoader(litdata.StreamingDataset(str(tmp_path)), 2), sharded=sharded)
        with refused("litdata.*drop_last=False"):
            list(
                Accelerator(cpu=True).prepare(
                    DataLoader(litdata.StreamingDataset(str(tmp_path)), 2)
                )
            )
        for cls in (DataLoader, litdata.StreamingDataLoader):
            stream = litdata.StreamingDataset(str(tmp_path), drop_last=False)
            assert ids(cls(stream, batch_size=2), sharded=True) == list(range(11))

    run_on_ranks(2, job)


def test_mosaic(tmp_path):
    with streaming.MDSWriter(out=str(tmp_path / "data"), columns={"id": "int"}) as writer:
        for index in range(7):
            writer.write({"id": index})

    def job(sharded, **options):
        stream = streaming.StreamingDataset(local=str(tmp_path / "data"), batch_size=2, **options)
        if options:
            assert ids(DataLoader(stream, 2)) == list(range(7))
            return
        with refused("Mosaic.*replication="):
            if sharded is None:
                list(Accelerator(cpu=True).prepare(DataLoader(stream, 2)))
            ids(DataLoader(stream, 2), sharded=sharded)

    for sharded, options in [(None, {}), (False, {}), (True, {}), (False, {"replication": 2})]:
        run_on_ranks(2, lambda: job(sharded, **options))  # noqa: B023
        streaming.base.util.clean_stale_shared_memory()


class Cuts:
    def __getitem__(self, cuts):
        return {"id": torch.tensor([int(cut.id[-4:]) for cut in cuts])}


@pytest.mark.ranks(2)
def test_lhotse():
    def loader(**options):
        cuts = DummyManifest(lhotse.CutSet, begin_id=0, end_id=5)
        return DataLoader(
            Cuts(), sampler=SimpleCutSampler(cuts, max_cuts=2, **options), batch_size=None
        )

    for sharded in (False, True):
        with refused("SimpleCutSampler splits.*world_size=1, rank=0"):
            ids(loader(), sharded=sharded)
    assert ids(loader(world_size=1, rank=0)) == list(range(5))


@pytest.mark.ranks(2)
def test_each_meta_tensor_keeps_its_affine():
    images = [monai.data.MetaTensor(torch.ones(1, 2, 2), torch.eye(4) * (i + 1)) for i in range(5)]
    loader = prepare(DataLoader(images, 2, collate_fn=monai.data.list_data_collate))
    with refused("MetaTensor has attributes.*Rows"):
        gathered(loader)
    got = collected(loader, lambda batch: Rows(monai.data.decollate_batch(batch)))
    assert [image.affine[0, 0] for image in got] == [1, 2, 3, 4, 5]


def test_a_tensordict_is_not_rebuilt_without_its_batch_size():
    data = tensordict.TensorDict({"x": torch.ones(2)}, batch_size=[2])
    with refused("TensorDict has a layout.*dict of plain"):
        gather(data)
    assert flat([gather(data.to_dict())["x"]]) == [1, 1]


@pytest.mark.ranks(3)
def test_other_libraries_metrics_are_exact_with_split_last():
    torch.manual_seed(0)
    scores, labels = torch.rand(37, 2, 3, 3), torch.rand(37, 2, 3, 3) > 0.5
    dice = monai.metrics.DiceMetric()
    accuracy, error = torchmetrics.Accuracy("binary"), ignite.metrics.MeanAbsoluteError()
    for ids in prepare(DataLoader(range(37), 4), split_last=True):
        dice(scores[ids] > 0.5, labels[ids])
        accuracy.update(scores[ids], labels[ids])
        error.update((scores[ids], labels[ids].float()))
    want = monai.metrics.compute_dice(scores > 0.5, labels).nanmean(1).mean()
    assert dice.aggregate().item() == pytest.approx(want.item()) and len(dice.get_buffer()) == 37
    assert accuracy.compute() == ((scores > 0.5) == labels).float().mean()
    assert error.compute() == pytest.approx((scores - labels.float()).abs().sum().item() / 37)
