"""How the start of `map_batches` grows with its input, and what a Collector keeps for a batch.

torchrun --nproc_per_node 2 benchmarks/scale.py
"""

import time
import tracemalloc
from contextlib import suppress

import torch
from torch.utils.data import DataLoader

import gatherlib

world = gatherlib.init()


def start(prompts):
    """Return the seconds until the first batch, and the peak of memory by then."""
    started, found = time.perf_counter(), []

    def stop(batch):
        found.extend([time.perf_counter() - started, tracemalloc.get_traced_memory()[1]])
        raise StopIteration

    with suppress(gatherlib.GatherError):
        gatherlib.map_batches(stop, prompts, batch_size=16, sort_by=len)
    return found


def traced(work):
    tracemalloc.start()
    result = work()
    tracemalloc.stop()
    return result


def bytes_per_batch(batches=100_000):
    loader = gatherlib.prepare(DataLoader(range(batches * world.size)))
    results, row = gatherlib.Collector(loader), torch.zeros(1, dtype=torch.uint8)
    for _ in loader:
        results.add(row)
    return tracemalloc.get_traced_memory()[0] / batches


lines = []
for count in (1_000_000, 10_000_000):
    prompts = ["word " * (index % 37) + str(index) for index in range(count)]
    gatherlib.gather(None)
    seconds, peak = start(prompts)[0], traced(lambda own=prompts: start(own))[1]
    lines.append(f"{count:,} prompts: first batch after {seconds:.2f} s, {peak / 1e6:.0f} MB")
lines.append(f"A Collector keeps {traced(bytes_per_batch):.0f} bytes for a batch of one byte")
if world.rank == 0:
    print(*lines, sep="\n")
