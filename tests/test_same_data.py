"""The ranks compare their data: what must be the same, and what must not."""

import random

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import BatchSampler, DataLoader, Sampler, Subset, get_worker_info

from gatherlib import Collector, Mean, gather_for_metrics, prepare
from gatherlib.loading.sources import fingerprint

from ranks import everyones, rank, refused
from samples import Mapped, Stream, collected, flat, gathered

pytestmark = pytest.mark.ranks(2)


def own_order(size=40):
    return random.Random(rank()).sample(range(size), size)


def table(ids):
    return datasets.Dataset.from_dict({"id": ids})


def swapped_pair():
    names = [f"file {i}" for i in range(1000)]
    names[501:503] = names[501:503][:: 1 - 2 * rank()]
    return names


def noisy(ids, chance=1.0):
    noise = np.random.default_rng()
    return Mapped(ids, lambda i: {"id": i, "flip": noise.random() < chance / 2})


DIFFERENT = {
    "a list": lambda: DataLoader(own_order(), 2),
    "two of a thousand names": lambda: DataLoader(swapped_pair(), 2),
    "a wrapper": lambda: DataLoader(Mapped(own_order(), str), 2),
    "in workers": lambda: DataLoader(Mapped(own_order(), str), 2, num_workers=2),
    "behind a map": lambda: DataLoader(table(own_order()).map(lambda row: {"x": 1}), 2),
    "split by node": lambda: DataLoader(split_dataset_by_node(table(range(40)), rank(), 2), 2),
    "beside an augmentation": lambda: DataLoader(noisy(own_order()), 2),
    "ready batches": lambda: DataLoader(torch.tensor(own_order()).split(4), batch_size=None),
    "lists of indices": lambda: DataLoader(
        torch.tensor(own_order()), batch_size=None, sampler=BatchSampler(range(40), 4, False)
    ),
    "text keys": lambda: DataLoader({"a": rank(), "b": 2}, sampler="ab"),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_different_data_of_one_length_is_refused(name):
    loader = prepare(DIFFERENT[name]())
    for _ in range(2):
        with refused("different data of one length.*listdir.*check_data=False"):
            list(loader)
    assert list(prepare(DIFFERENT[name](), check_data=False))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("chance", [1, 0.2])
def test_an_augmentation_with_its_own_generator_is_not_refused(chance, workers):
    for _ in range(3 if workers else 100):
        loader = prepare(DataLoader(noisy(range(9), chance), 2, num_workers=workers))
        assert gathered(loader, lambda batch: batch["id"]) == list(range(9))


def test_the_check_loads_a_few_samples_once_and_where_the_loader_would():
    loaded = []
    loader = prepare(DataLoader(Mapped(range(100), lambda i: loaded.append(i) or i), 5))
    assert [len(gathered(loader)) + len(loaded) for _ in range(2)] == [100 + 58, 100 + 108]

    def in_worker(index):
        loaded.append(index)
        return get_worker_info().dataset.offset + index

    def open_file(_):
        get_worker_info().dataset.offset = 10

    loaded.clear()
    original = DataLoader(Mapped(range(5), in_worker), 2, num_workers=2, worker_init_fn=open_file)
    assert gathered(prepare(original)) == list(range(10, 15)) and not loaded


def test_samples_that_the_sampler_avoids_may_raise():
    assert gathered(prepare(DataLoader(Mapped(range(9), lambda i: 6 // i), sampler=[1, 2]))) == [
        6,
        3,
    ]


@pytest.mark.ranks(1)
def test_a_selection_of_a_hugging_face_table_shows_in_its_description():
    """It reads the private `_indices`. This fails if that changes."""
    one, other = (fingerprint.describe(table(range(9)).select(x)) for x in ([4, 1], [1, 4, 2][::2]))
    assert "subset" in one and one != other


def test_a_sampler_that_steers_its_data_set_is_refused():
    class Scales(Sampler):
        def __iter__(self):
            for index in range(8):
                dataset.scale = 1 + index // 4
                yield index

    dataset = Mapped(range(8), lambda i: i * dataset.scale)
    dataset.scale = 1
    with refused("changes the data set's `scale`.*Yield that value"):
        list(prepare(DataLoader(dataset, 2, sampler=Scales())))


class Strided(Sampler):
    """Like timm's ordered sampler, it splits by rank, and evens the parts out."""

    def __init__(self, size, even_out="pad", num_replicas=2, own=None):
        self.num_replicas, self.rank = num_replicas, rank() if own is None else own
        self.order = list(range(size))
        if even_out == "pad":
            self.order += self.order[: -size % num_replicas]
        elif even_out == "drop":
            del self.order[size - size % num_replicas :]

    def __iter__(self):
        return iter(self.order[self.rank :: self.num_replicas])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("even_out", ["pad", "drop"])
def test_a_sampler_that_evens_the_ranks_out_is_refused_with_what_is_exact(even_out, sharded):
    with refused("Strided splits the data by rank.*num_replicas=1, rank=0"):
        list(prepare(DataLoader(range(5), 2, sampler=Strided(5, even_out)), sharded=sharded))
    advised = DataLoader(range(5), 2, sampler=Strided(5, even_out, 1, 0))
    assert gathered(prepare(advised)) == list(range(5))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("even_steps", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(9), 2),
        lambda: DataLoader(range(9), 2, shuffle=True),
        lambda: DataLoader(Subset(range(9), range(3 * rank(), min(3 * rank() + 4, 9))), 2),
        lambda: DataLoader(Stream(range(9)), 2),
        lambda: DataLoader(Stream(range(999)), 2),
        lambda: DataLoader(Stream(range(rank() % 2, 9, 2)), 2),  # Split by the local rank
        lambda: [[1, 2], [3]],
    ],
)
def test_parts_that_are_the_same_or_overlap_are_refused(make, even_steps):
    with refused("said to be sharded, but.*leave `sharded` out.*check_data=False"):
        list(prepare(make(), sharded=True, even_steps=even_steps))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(5), 2, sampler=Strided(5, None)),
        lambda: DataLoader(range(6), 2, sampler=Strided(6)),
        lambda: DataLoader(Subset(range(9), range(rank(), 9, 2)), 2, shuffle=True),
        lambda: DataLoader(range(9), 2, sampler=[rank()] * 3),
        lambda: DataLoader(range(5 * rank(), 5 * rank() + 5), 2),
        lambda: DataLoader(Stream([0, 0, 0, rank()])),
    ],
)
def test_true_parts_are_accepted(make):
    got = gathered(prepare(make(), sharded=True))
    assert sorted(got) == sorted(flat(everyones(flat(make()))))


@pytest.mark.parametrize("stop", [lambda: 99, lambda: 4 + rank()])
def test_streams_that_part_late_are_refused_under_partial(stop):
    def partly(items):
        loader = prepare(DataLoader(Stream(items)))
        results = Collector(loader)
        for _, batch in zip(range(stop()), loader, strict=False):
            results.add(batch)
        return results.gather(partial=True)

    with refused("different batches"):
        partly([0, 1, 2, 3, *own_order(16)])
    assert partly(range(20))[:8].tolist() == list(range(8))


def mean_of(loader, values):
    mean = Mean(loader)
    for batch in loader:
        mean.add(values(batch).sum(), values(batch).numel())
    return mean.compute()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("use", [gathered, collected, mean_of])
def test_model_parallel_peers_must_hold_the_same_results(use):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    loader = prepare(DataLoader(torch.arange(20.0).view(5, 4), 2), group=mesh)
    with refused("peers of a rank have different values.*all-reduce"):
        use(loader, lambda batch: batch.chunk(2, dim=1)[rank() % 2 if rank() > 1 else 0])
    rounded = use(loader, lambda batch: batch * (1 + 1e-6 * (rank() % 2)))
    assert torch.as_tensor(rounded).mean().item() == pytest.approx(9.5, 1e-4)


@pytest.mark.ranks(4)
def test_a_slice_of_a_mesh_gives_its_peers_one_shuffle():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    loader = prepare(DataLoader(range(23), 2, shuffle=True), group=mesh["dp"])
    first, second, third, fourth = everyones(flat(loader))
    assert first == second != third == fourth


@pytest.mark.ranks(4)
def test_one_stage_of_a_pipeline_may_use_its_slice_in_a_fixed_order():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    with refused("other stages.*whole mesh"):
        prepare(DataLoader(range(5), shuffle=True), group=mesh["dp"])
    if rank() > 1:
        for batch in prepare(DataLoader(range(2)), group=mesh["dp"]):
            assert gather_for_metrics(batch).tolist() == [0, 1]
