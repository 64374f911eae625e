"""`gatherlib check`: run it under a launcher, to test that set-up before a real job."""

import argparse
import socket
import statistics
import time
from collections.abc import Callable
from typing import Any

import gatherlib

_LARGE_BYTES = 16 << 20


def register(commands: Any) -> None:
    summary = "show the ranks, prove an exact gather, and time the links"
    parser = commands.add_parser("check", help=summary, description=f"Under a launcher: {summary}.")
    parser.add_argument("--ranks", type=int, help="fail unless the job has this many ranks")
    parser.add_argument("--backend", help="such as gloo, nccl or mpi")
    parser.add_argument("--timeout", type=float, default=60, help="in seconds (default: 60)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    import torch

    world = gatherlib.init(options.backend, timeout=options.timeout)
    if options.ranks not in (None, world.size):
        raise gatherlib.GatherError(
            f"The job has {world.size} ranks, not {options.ranks}. Check the launcher's arguments."
        )

    def gather(data: Any) -> Any:
        return gatherlib.gather(data, timeout=options.timeout)

    def say(line: str) -> None:
        if world.rank == 0:
            print(line, flush=True)

    place = f"host {socket.gethostname()}  device {world.device}  back end {world.backend}"
    for line in gather(f"rank {world.rank}  {place}"):
        say(line)
    say(f"exact: {_prove(world, options.timeout)} samples, each once and in order")

    share = max(_LARGE_BYTES // max(world.size - 1, 1), 1)
    small = torch.zeros(1, device=world.device)
    large = torch.ones(share, dtype=torch.uint8, device=world.device)
    say(f"latency: {_seconds(lambda: gather(small)[0].item(), 100) * 1e6:.0f} us per gather")
    speed = share * (world.size - 1) / _seconds(lambda: gather(large)[-1].item(), 5)
    say(f"bandwidth: {speed / 1e6:.0f} MB/s into rank 0" if speed else "bandwidth: no other rank")


def _prove(world: "gatherlib.Group", timeout: float) -> int:
    from torch.utils.data import DataLoader

    samples = 4 * world.size + 1  # The last round has one short batch, and fillers.
    dataset: Any = range(samples)
    loader = gatherlib.prepare(DataLoader(dataset, batch_size=2))
    results, ids = gatherlib.Collector(loader), []
    for batch in loader:
        ids += gatherlib.gather_for_metrics(batch.to(world.device), timeout=timeout).tolist()
        results.add({"wide": batch[:, None].expand(-1, 20_000), "text": list(map(str, batch))})
    whole = results.gather(timeout=timeout)
    is_exact = ids == whole["wide"][:, -1].tolist() == list(range(samples))
    verdicts = gatherlib.gather(is_exact and len(set(whole["text"])) == samples, timeout=timeout)
    if not all(verdicts):
        raise gatherlib.GatherError(f"Rank {verdicts.index(False)} received wrong rows.")
    return samples


def _seconds(action: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
