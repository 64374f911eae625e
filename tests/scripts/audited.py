"""An evaluation with no gatherlib in it, and loaders of several kinds. argv: a variant."""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(data)


rank = int(os.environ.get("RANK", os.environ.get("PMI_RANK", 0)))
if "RANK" in os.environ and sys.argv[1] != "no group":
    dist.init_process_group("gloo")
torch.manual_seed(0)
data = range(37)
loaders = [
    DataLoader(data, 4, sampler=DistributedSampler(data, 2, rank, shuffle=False), num_workers=1),
    DataLoader(data, 4, sampler=DistributedSampler(data, 2, rank), drop_last=True),
    DataLoader(data, 6, sampler=range(rank, 37, 2)),
    DataLoader(Stream(), 4),
    DataLoader(range(10 * rank, 10 * rank + 10), 4, shuffle=True),
]
for loader in loaders[-1:] if sys.argv[1] == "clean" else loaders:
    next(iter(loader))
    seen = [batch.tolist() for batch in loader]
print(f"rank {rank} computed", seen, torch.rand(1).item())
if dist.is_initialized():
    dist.destroy_process_group()
if sys.argv[1] == "fail" and rank == 1:
    raise ZeroDivisionError
