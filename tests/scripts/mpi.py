"""Scenarios for `mpiexec`, chosen by argv."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch.utils.data import DataLoader

import gatherlib

from ranks import refused
from samples import Mapped, gathered, numbers

comm = MPI.COMM_WORLD


def subgroups():
    others = comm.Split(1 if comm.rank else MPI.UNDEFINED)
    if comm.rank == 0:
        with refused("not in that group"):
            gatherlib.gather(1, group=others)
        return
    pending = others.irecv(source=1 - others.rank)  # The user's own message is left alone.
    assert gathered(numbers(11, 2, group=others)) == list(range(11))
    large = gatherlib.gather(torch.full((99_999,), comm.rank), group=others, dst=0)
    assert large is None if comm.rank == 2 else large.unique().tolist() == [1, 2]
    others.send("mine", 1 - others.rank)
    assert pending.wait() == "mine"
    assert not dist.is_initialized()
    with refused("balance=True needs.*store"):
        numbers(3, 1, group=others, balance=True)


def huge():
    size = 2**31 + 8 if comm.rank else 1
    data = torch.zeros(size, dtype=torch.uint8)
    data[:: 2**20] = 7
    got = gatherlib.gather(data, group=comm, dst=0)
    if comm.rank == 0:
        assert len(got) == 2**31 + 9 and got[1 :: 2**20].eq(7).all()
        assert got.count_nonzero() == 2050


def mismatch():
    with refused("different keys"):
        gatherlib.gather({comm.rank: 1})
    assert gatherlib.gather(comm.rank) == [0, 1, 2]


def early_exit():
    gatherlib.gather(1)
    if comm.rank != 1:
        with refused("lost contact with rank 1"):
            gatherlib.gather(1)


def fails_first():
    gatherlib.init()
    if comm.rank == 0:
        with refused("lost contact with rank 1"):
            gatherlib.gather(1)


def late():
    gatherlib.gather(1)
    if comm.rank == 1:
        time.sleep(3)
        return
    with refused("timed out after 1 s waiting for rank 1"):
        gatherlib.gather(1, timeout=1)
    with refused("failed earlier"):
        gatherlib.gather(1)


def load_error():
    try:
        gathered(gatherlib.prepare(DataLoader(Mapped(range(8), lambda i: 1 // (i - 3)))))
    except ZeroDivisionError:
        time.sleep(8)  # As if in a barrier
    except gatherlib.RankLostError as error:
        assert "Rank 1 could not load a batch" in str(error)


def stopped():
    from gatherlib.groups import mpi_group

    mpi_group._GOODBYE_SECONDS = 1
    gatherlib.gather(1)
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    with refused("waiting for rank 1"):
        gatherlib.gather(1, timeout=1)


for name in sys.argv[1:]:
    globals()[name]()
print(f"rank {comm.rank} is done", flush=True)
