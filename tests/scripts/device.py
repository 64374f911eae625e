"""What must hold for tensors on a device. The GPU tests run it under torchrun, on NCCL."""

import os
import sys

import torch
import torch.distributed as dist

import gatherlib
from gatherlib import Collector, Mean, Rows, gather, gather_for_metrics

from ranks import refused
from samples import numbers


def check(world):
    device, ranks = world.device, range(world.size)

    def data(ids):
        ragged = torch.ones(len(ids), int(ids[0]) % 3 + 1, dtype=torch.bfloat16, device=device)
        return {"ids": ids.to(device), "ragged": ragged, "cpu": ids, "text": list(map(str, ids))}

    loader, seen = numbers(11, 2), []
    results, mean = Collector(loader, pad_value=0), Mean(loader)
    for batch in loader:
        got = gather_for_metrics(data(batch), pad_value=0)
        assert got["ids"].device == got["ragged"].device == device and got["cpu"].is_cpu
        assert got["ids"].tolist() == got["cpu"].tolist() and len(got["text"]) == len(got["cpu"])
        assert got["ragged"].sum(1).tolist() == [(i - i % 2) % 3 + 1 for i in got["cpu"].tolist()]
        seen += got["ids"].tolist()
        results.add(data(batch))
        mean.add(batch.to(device).sum(), len(batch))
    whole = results.gather()
    assert seen == whole["ids"].tolist() == list(range(11)) and whole["ids"].is_cpu
    assert mean.compute() == 5

    for place in (device, "cpu"):
        for dst in (None, world.size - 1):
            mine = torch.full((3_000_000 * world.rank + 1,), world.rank, device=place)
            got = gather((mine, mine[:0], mine[0] > 0), dst=dst)
            if dst in (None, world.rank):
                assert got[0].unique_consecutive().tolist() == list(ranks)
                assert got[0].device == mine.device and got[2].tolist() == [r > 0 for r in ranks]

    assert gather(torch.ones(1, device=device) if world.rank == 0 else []).tolist() == [1]
    mixed = gather(torch.tensor([world.rank], device=device if world.rank == 0 else "cpu"))
    assert mixed.tolist() == list(ranks)
    records = gather(Rows([torch.full((2,), world.rank, device=device)]))
    assert [(row.device, row.tolist()) for row in records] == [(device, [r, r]) for r in ranks]
    if world.size > 1:
        with refused("different keys"):
            gather({world.rank: mine})


def check_gpu(world, backend):
    assert world.device.type == "cuda" and world.direct_device == world.device
    contexts = [torch._C._cuda_hasPrimaryContext(i) for i in range(torch.cuda.device_count())]
    assert contexts == [i == world.device.index for i in range(len(contexts))]
    if "gloo" in backend:  # With Gloo for the headers, the host never waits for the GPU.
        tensor = torch.ones(4, device=world.device)
        torch.cuda.set_sync_debug_mode("error")
        gather(tensor)
        torch.cuda.set_sync_debug_mode("default")


if __name__ == "__main__":
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host.
        os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(sys.argv[1])
    check(gatherlib.init())
    check_gpu(gatherlib.init(), sys.argv[1])
    dist.destroy_process_group()
    print("exact on the GPU")
