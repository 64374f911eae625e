"""Times contenders in turns within one job, and checks that they agree."""

import gc
import statistics
import time
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

CASES = {}
FLOOR = "floor"


@dataclass(frozen=True)
class Case:
    title: str
    build: object
    jobs: tuple
    rounds: int


def case(title, *jobs, rounds=9):
    """Register a function that returns {name: contender}, gatherlib first.

    `jobs` are those to run it in, such as "gloo2". A contender takes a `Clock`, runs what counts
    under it, and returns its result.
    """

    def register(build):
        CASES[build.__name__] = Case(title, build, jobs, rounds)
        return build

    return register


class Clock:
    def __init__(self, device):
        self.seconds, self._is_gpu = 0.0, device.type == "cuda"

    def call(self, function, *arguments, **options):
        started = time.perf_counter()
        result = function(*arguments, **options)
        if self._is_gpu:
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - started
        return result

    @contextmanager
    def running(self):
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started
        self.call(int)


def measure(contenders, rounds, device):
    """Each contender's quartiles in seconds, on the slowest rank. A first round warms up."""
    times = {name: [] for name in contenders}
    names = list(contenders)
    for number in range(rounds + 1):
        results = {}
        for name in names[number % len(names) :] + names[: number % len(names)]:
            clock = Clock(device)
            gc.collect()
            _slowest(0)
            result = contenders[name](clock)
            results[name] = result if number == 0 else None
            del result
            times[name].append(_slowest(clock.seconds))
        for name in set(names) - {FLOOR}:
            _check_equal(results[name], results[names[0]], name)
    return {name: statistics.quantiles(values[1:], n=4) for name, values in times.items()}


def _check_equal(got, want, name):
    if isinstance(want, dict):
        got, want = [got[key] for key in want], list(want.values())
    if isinstance(want, torch.Tensor):
        assert got.equal(want), f"{name} has another result"
    elif isinstance(want, (list, tuple)):
        for pair in zip(got, want, strict=True):
            _check_equal(*pair, name)
    else:
        assert got == want, f"{name} has another result: {got}, not {want}"


def _slowest(seconds):
    if not dist.is_initialized():
        return seconds
    all_seconds = [None] * dist.get_world_size()
    dist.all_gather_object(all_seconds, seconds)
    return max(all_seconds)
