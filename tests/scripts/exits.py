"""Ends right after a gather, in forked copies, so that many runs are quick. argv: the runs."""

import os
import sys
import tempfile
import threading

import torch
import torch.distributed as dist

import gatherlib.gathering


def job(rank, store, run):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    threads = threading.active_count()
    gatherlib.gather(torch.ones([1, 500_000][run // 2 % 2]))
    assert threading.active_count() == threads
    if run % 2:
        dist.destroy_process_group()


for run in range(int(sys.argv[1])):
    folder, children = tempfile.mkdtemp(dir=sys.argv[2]), []
    for rank in range(2):
        if (child := os.fork()) == 0:
            job(rank, f"{folder}/store", run)
            sys.exit()  # Through Python's whole shutdown, which is where Gloo can abort
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0], f"in run {run}"
print("all exits are clean")
