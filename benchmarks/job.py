"""One job of the benchmark. argv: its name, a file for the rows, and the cases to run."""

import gc
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import gatherlib

import gathers  # noqa: F401
import loops  # noqa: F401
import mapping  # noqa: F401
import metrics  # noqa: F401
import planning  # noqa: F401
from harness import CASES, measure

name, output, *chosen = sys.argv[1:]
is_cpu = not name.startswith("nccl")
world = gatherlib.init("gloo" if is_cpu else None)
device = torch.device("cpu") if is_cpu else world.device
job = SimpleNamespace(rank=world.rank, size=world.size, device=device, is_cpu=is_cpu, group=None)
if name.startswith("mpi"):  # The peers have no MPI transport, and stay on Gloo.
    from mpi4py import MPI

    job.group = MPI.COMM_WORLD
gc.freeze()  # Or the libraries' own objects make each collection slow, for whoever is running.

rows = []
for key, case in CASES.items():
    if name in case.jobs and (not chosen or key in chosen):
        if world.rank == 0:
            print(f"{name}: {case.title}", file=sys.stderr)
        times = measure(case.build(job), case.rounds, device)
        rows.append({"work": case.title, "job": name, "case": key, "times": times})
if world.rank == 0:
    Path(output).write_text(json.dumps(rows))
gatherlib.gather(None)  # A script is sure to exit cleanly after a gather.
