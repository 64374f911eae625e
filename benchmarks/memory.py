"""Peak memory, and the speed of a folder. Linux only. It writes 4 GB under the working directory.

torchrun --nproc_per_node 2 benchmarks/memory.py
"""

import os
import re
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import gatherlib
from gatherlib.planning import plan_dataset

from planning import TOKENIZER, write_corpus

MB = 1_000_000
world = gatherlib.init("gloo")


def status(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextmanager
def measured(title, size=None):
    """Prints each rank's peak above what it held before, and the speed."""
    gatherlib.gather(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, started = status("VmRSS"), time.perf_counter()
    yield
    peaks = gatherlib.gather(round((status("VmHWM") - before) / MB))
    speed = f", {size / MB / (time.perf_counter() - started):,.0f} MB/s" if size else ""
    if world.rank == 0:
        print(f"{title}: extra MB by rank {peaks}{speed}", flush=True)


def collect(batches, make, **options):
    loader = gatherlib.prepare(DataLoader(range(batches)))
    results = gatherlib.Collector(loader, **options)
    for batch in loader:
        results.add(make(batch.item()))
    return results


def gathers():
    even = collect(800, lambda i: torch.ones(1, MB // 4))
    ragged = collect(800, lambda i: torch.ones(10, MB // 40 - i % 9), pad_value=0)
    for title, results, dst in [("", even, None), (", dst=0", even, 0), (", padded", ragged, None)]:
        with measured(f"Collector.gather of 800 MB{title}"):
            results.gather(dst)


def folder(place):
    batch, batches = torch.arange(MB).float()[None], 1000
    size = batch.nbytes * batches
    with (
        measured("The disk itself, 4 GB with fsync", size),
        open(place / f"{world.rank}", "wb") as f,
    ):
        for _ in range(batches // world.size):
            f.write(batch.numpy())
        os.fsync(f.fileno())
    (place / f"{world.rank}").unlink()
    with measured("Collecting 4 GB into a folder", size):
        results = collect(batches, lambda i: batch, folder=place / "run")
        results.finish()
    with measured("Reading it back in the job", size):
        assert sum(piece.eq(batch).all(1).sum() for piece in results.pieces()) == batches
    with measured("Reading it back in one process", size):
        if world.rank == 0:
            assert sum(map(len, gatherlib.Results(place / "run"))) == batches


def plans():
    for number, rows in enumerate((20_000, 20_000, 200_000)):
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            write_corpus(file, rows * (world.rank == 0))
            with measured(f"Planning {rows:,} texts{', to warm up' * (not number)}"):
                if world.rank == 0:
                    plan_dataset(file.name, TOKENIZER, seq_length=2048, packing="bfd")


gathers()
(shared,) = gatherlib.gather([tempfile.mkdtemp(dir=".")] if world.rank == 0 else [])
try:
    folder(Path(shared))
finally:
    shutil.rmtree(shared, ignore_errors=True)
plans()
