"""One script for every launcher: argv has the expected size and back end."""

import sys

import torch
import torch.distributed as dist

import gatherlib

from programs import check

size, backend = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]
world = gatherlib.init()
assert (world.size, world.backend.split("+")[0]) == (int(size), backend), world
assert dist.is_initialized() == (backend == "gloo")
for seed in range(25):
    check(seed, world.size)
large = gatherlib.gather(torch.full((3_000_000,), world.rank), dst=world.size - 1)
assert large is None or large.unique_consecutive().tolist() == list(range(world.size))
print(f"rank {world.rank} is exact")
