"""Real ranks for tests: forked for speed, or started by a launcher."""

import multiprocessing.connection
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import gatherlib
import gatherlib.gathering  # Here once, and not in every fork
from gatherlib.attribution.loops import LOOPS

ROOT = Path(__file__).parent.parent


def rank():
    return gatherlib.init().rank


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def refused(pattern):
    return pytest.raises(gatherlib.GatherError, match=f"(?s){pattern}")


def everyones(value):
    """Each rank's value, by a route that does not depend on gatherlib."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def counting_collectives():
    """Yield a function that says how many operations Gloo has been given so far."""
    counter = dist.group.WORLD._get_sequence_number_for_group
    start = counter()
    yield lambda: counter() - start


def run_on_ranks(size, body, limit=120, silent=(), start=None):
    """Run `body` on `size` fresh processes, seeded differently. A world of one has no group.

    Returns what it returned, by rank. The ranks in `silent` are expected to die or hang.
    `start(rank, store)` replaces the making of the Gloo group.
    """
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes, failures, results = [], [], [], {}
        for number in range(size):
            ours, theirs = fork.Pipe()
            arguments = (number, size, f"{folder}/store", body, theirs, start)
            processes.append(fork.Process(target=_rank_main, args=arguments))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        deadline = time.monotonic() + limit
        waiting = [pipe for number, pipe in enumerate(pipes) if number not in silent]
        while waiting and not failures:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                failures.append(f"Ranks {[pipes.index(pipe) for pipe in waiting]} hang.")
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure, results[pipes.index(pipe)] = pipe.recv()
                except EOFError:
                    failure = "The process died."
                if failure:
                    failures.append(f"Rank {pipes.index(pipe)}: {failure}")
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With its loader workers
            process.kill()
            process.join()
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return results


def _rank_main(number, size, store, body, pipe, start):
    os.setpgid(0, 0)
    LOOPS._recent.clear()  # Those of the doctests, which run in the parent
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        if size > 1:
            os.environ.update(RANK=str(number), LOCAL_RANK=str(number), MASTER_ADDR="127.0.0.1")
            os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), MASTER_PORT="0")
            if start:
                start(number, store)
            else:
                dist.init_process_group("gloo", f"file://{store}", rank=number, world_size=size)
        seed_all(number)
        pipe.send((None, body()))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    time.sleep(600)  # Stay connected, so that a rank that is stuck shows as a hang.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(size):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(size)]
    return [*command, "--master_addr", "127.0.0.1", "--master_port", free_port()]


def run(*command, expect=0, timeout=600, cwd=ROOT, **variables):
    """Run a command with this Python's programs first on the path, and return its output."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {
        "PATH": path,
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests"])),
        **variables,
    }
    with subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # Launchers pass this on to their ranks.
    assert expect is None or process.returncode == expect, output
    return output
