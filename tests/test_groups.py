"""Subgroups, meshes, and what launchers say."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.data import DataLoader

import gatherlib
from gatherlib import gather, prepare
from gatherlib.groups.launchers import Launch, current_launch, meeting_point

from ranks import everyones, rank, refused, seed_all
from samples import Stream, collected, flat, gathered, numbers


@pytest.mark.ranks(3)
def test_a_subgroup_without_rank_zero():
    members = dist.new_group([1, 2])
    if rank() > 0:
        loader = prepare(DataLoader(range(11), 2, shuffle=True), group=members)
        assert sorted(gathered(loader)) == list(range(11))
        assert gather(rank(), group=members, dst=0) == ([1, 2] if rank() == 1 else None)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "shape, names, distinct",
    [
        ((2, 2), ("dp", "tp"), 2),
        ((2, 2), ("cp", "dp_shard"), 2),
        ((2, 2), ("dp_replicate", "dp_shard"), 4),
        ((1, 2, 2), ("dp", "cp", "tp"), 1),
        ((4,), ("TP",), 1),
    ],
)
def test_model_parallel_peers_get_the_same_batches_and_count_once(shape, names, distinct):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    dist.new_group([0, 1])  # Ranks are now in different numbers of groups.
    original = DataLoader(range(23), 2, shuffle=True)
    loader = prepare(original, group=mesh)
    got = gathered(loader)
    assert len({tuple(rows) for rows in everyones(flat(loader))}) == distinct
    assert len(gather(1, group=mesh)) == distinct
    seed_all(0)
    assert got == flat(original)


@pytest.mark.ranks(4)
def test_sharded_data_on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    own = DataLoader([range(5), range(5, 14)][rank() // 2], 2, shuffle=True)
    orders = everyones(collected(prepare(own, group=mesh, sharded=True)).tolist())
    assert orders == [orders[0]] * 4 and sorted(orders[0]) == list(range(14))
    with refused("model-parallel peers"):
        list(prepare(DataLoader(Stream([rank()])), group=mesh, sharded=True))


@pytest.mark.ranks(3)
def test_a_mesh_over_some_ranks():
    mesh = DeviceMesh("cpu", [1, 2], mesh_dim_names=("dp",))
    if rank() == 0:
        with refused("not in that group"):
            numbers(5, 2, group=mesh)
    else:
        assert gathered(numbers(5, 2, group=mesh)) == list(range(5))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("names", [None, ("experts",)])
def test_unknown_dimensions_are_refused_with_the_way_to_name_them(names):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=names)
    with refused("splits the data.*mesh_dim_names="):
        numbers(5, 2, group=mesh)
    named = DeviceMesh(mesh.device_type, mesh.mesh, mesh_dim_names=("dp",))
    assert gathered(numbers(5, 2, group=named)) == list(range(5))


@pytest.mark.ranks(2)
def test_a_dtensor_is_refused_and_what_it_points_to_works():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    tensor = DTensor.from_local(torch.tensor([[rank()]]), mesh, [Shard(1)])
    for data in (tensor, [{"nested": tensor}]):
        with refused("DTensor.*full_tensor"):
            gather(data, group=mesh)
    assert gather(tensor.full_tensor(), group=mesh).tolist() == [[0, 1]]
    pending = tensor.redistribute(placements=[Replicate()], async_op=True).to_local()
    assert gather(pending, group=mesh).tolist() == [[0, 1]]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split_last", [False, True])
def test_fsdp2_with_ragged_batches(split_last):
    torch.manual_seed(0)
    inputs, model = torch.randn(11, 4), torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in "ab"))
    reference = copy.deepcopy(model)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp_shard",))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    batches = [[0, 1, 2], [3], [4, 5, 6, 7], [8, 9], [10]]
    with torch.no_grad():
        got = collected(
            prepare(DataLoader(inputs, batch_sampler=batches), group=mesh, split_last=split_last),
            model,
        )
        torch.testing.assert_close(got, reference(inputs))


SLURM = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{k}": v for k, v in [("RANK", "3"), ("SIZE", "4"), ("LOCAL_RANK", "0")]
}


@pytest.mark.parametrize(
    "variables, want",
    [
        ({}, None),
        ({"SLURM_NTASKS": "8"}, None),
        (SLURM, (5, 8, 1)),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "6"}, (5, 6, 1)),
        (SLURM | OPEN_MPI, (3, 4, 0)),
        (SLURM | {"PMI_RANK": "5", "PMI_SIZE": "8"}, (5, 8, 1)),
        (SLURM | {"RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "2"}, (9, 16, 2)),
    ],
)
def test_the_innermost_launcher_counts(variables, want, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    launch = current_launch()
    assert (launch and launch[1:4]) == want


def test_slurm_ranks_meet_at_the_first_host(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_NODELIST": "n[07-09]", "SLURM_JOB_ID": "3"})
    assert meeting_point(Launch("Slurm", 0, 2, 0, "SLURM_NTASKS")) == ("n07", "15300")
    assert meeting_point(Launch("MPI", 0, 2, 0, "OMPI_COMM_WORLD_SIZE")) is None


@pytest.mark.ranks(1)
def test_a_launcher_with_more_ranks_than_the_group_is_an_error(tmp_path):
    os.environ.update(SLURM)
    with refused("MASTER_ADDR.*srun"):
        numbers(3, 1)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    for call in (gatherlib.init, lambda: numbers(3, 1)):
        with refused("8 ranks .SLURM_NTASKS.*has 1"):
            call()
