"""What must hold for tensors on a device. They run on the stand-in, and on a GPU.

Each takes the world. This file needs only torch, NumPy and gatherlib.
"""

import tempfile
import threading

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import gatherlib
from gatherlib import Collector, Mean, Rows, gather, gather_for_metrics, prepare

SCENARIOS = {}


def scenario(function):
    return SCENARIOS.setdefault(function.__name__, function)


def fields(ids, device):
    ragged = torch.ones(len(ids), int(ids[0]) % 3 + 1, dtype=torch.bfloat16, device=device)
    on_device = ids.to(device)
    return {
        "ids": on_device,
        "odd": on_device % 2 == 1,
        "ragged": ragged,
        "cpu": ids,
        "text": list(map(str, ids.tolist())),
    }


@scenario
def a_pass_with_workers(world):
    device, seen = world.device, []
    loader = prepare(DataLoader(range(11), 2, num_workers=1, collate_fn=torch.tensor))
    results, mean = Collector(loader, pad_value=0), Mean(loader)
    scratch = torch.zeros(1, device=device)
    for batch in loader:
        got = gather_for_metrics(fields(batch, device), pad_value=0)
        ids = got["cpu"].tolist()
        assert got["ids"].device == got["ragged"].device == device and got["cpu"].is_cpu
        assert got["ids"].tolist() == ids and got["text"] == list(map(str, ids))
        assert got["odd"].tolist() == [i % 2 == 1 for i in ids]
        assert got["ragged"].sum(1).tolist() == [(i - i % 2) % 3 + 1 for i in ids]
        seen += ids
        results.add(fields(batch, device) | {"refilled": scratch.fill_(batch[0].item())})
        mean.add(batch.to(device).sum(), len(batch))
    whole = results.gather()
    assert seen == whole["ids"].tolist() == list(range(11)) and whole["ids"].is_cpu
    assert whole["refilled"].tolist() == list(range(0, 11, 2)) and mean.compute() == 5


@scenario
def a_stream_that_a_worker_pads(world):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.arange(7))

    loader = prepare(DataLoader(Stream(), 2, num_workers=1), even_batches=True)
    got = [gather_for_metrics(batch.to(world.device)) for batch in loader]
    assert torch.cat(got).tolist() == list(range(7))


@scenario
def a_folder(world):
    folder = gather(tempfile.mkdtemp())[0]
    loader = prepare(DataLoader(range(9), 2))
    results = Collector(loader, folder=folder)
    for batch in loader:
        results.add(batch.to(world.device))
    assert results.gather().tolist() == list(range(9))


@scenario
def sizes_from_none_to_beyond_the_staging_limit(world):
    for place in (world.device, "cpu"):
        for dst in (None, world.size - 1):
            for size in (1, 30_000, 3_000_000):
                own = torch.full((size * world.rank + 1,), world.rank, device=place)
                got = gather((own, own[:0], own[0] > 0), dst=dst)
                if dst in (None, world.rank):
                    counts = got[0].cpu().bincount().tolist()
                    assert counts == [size * rank + 1 for rank in range(world.size)]
                    assert got[0].cpu().diff().ge(0).all() and got[0].device == own.device
                    assert got[2].tolist() == [rank > 0 for rank in range(world.size)]


@scenario
def ranks_that_hold_a_field_in_different_places(world):
    device, is_first = world.device, world.rank == 0
    assert gather(torch.ones(1, device=device) if is_first else []).tolist() == [1]
    mixed = gather(torch.tensor([world.rank], device=device if is_first else "cpu"))
    assert mixed.tolist() == list(range(world.size))
    beside_empty = gather(np.ones(2) if is_first else torch.empty(0, device=device))
    assert isinstance(beside_empty, np.ndarray) and beside_empty.tolist() == [1, 1]


@scenario
def tensors_within_records_in_a_new_thread(world):
    own, got = Rows([torch.full((2,), world.rank, device=world.device)]), []
    thread = threading.Thread(target=lambda: got.extend(gather(own)))
    thread.start()
    thread.join()
    want = [(world.device, [rank, rank]) for rank in range(world.size)]
    assert [(row.device, row.tolist()) for row in got] == want


@scenario
def windows(world):
    loader = prepare(DataLoader(range(7), 2), even_batches=True)
    for window in gatherlib.accumulate(loader, 2):
        total = sum((batch.to(world.device) * window.sample_scales).sum() for batch in window)
        ids = gather_for_metrics(torch.cat(list(window))).float()
        assert abs(gather(total).mean().item() - ids.mean().item()) < 1e-5


@scenario
def a_subgroup(world):
    members = list(range(world.size))[-2:]
    group = dist.new_group(members)
    if world.rank in members:
        loader = prepare(DataLoader(range(5), 2), group=group)
        got = [gather_for_metrics(batch.to(world.device)) for batch in loader]
        assert torch.cat(got).tolist() == list(range(5))


@scenario
def a_refusal_leaves_the_group_usable(world):
    own = torch.ones(1, device=world.device)
    try:
        outcome = gather({world.rank: own})
    except gatherlib.RankMismatchError as error:
        outcome = str(error)
    assert world.size == 1 or "different keys" in outcome
    assert len(gather(own)) == world.size
