"""Every failure is named, on every rank."""

import gc
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from datetime import timedelta

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import gatherlib
from gatherlib import GatherError, Mean, gather, gather_for_metrics, prepare, settings
from gatherlib.exchange import wire
from gatherlib.groups import waiting
from gatherlib.payload.codecs import pickled

import campaign
from ranks import counting_collectives, free_port, rank, refused, run, run_on_ranks
from samples import Drawn, Mapped, Stream, collected, gathered, numbers


class Record:
    pass


@pytest.mark.parametrize("seed", range(2 * len(campaign.MESSAGES)))
def test_the_short_campaign(seed):
    want, messages = campaign.run_one(seed)
    assert messages and all(want in message for message in messages), messages


@pytest.mark.ranks(3)
def test_a_class_that_one_rank_lacks_is_an_error_on_all():
    data = [Record()] if rank() == 0 else []
    if rank() == 2:
        hidden = globals().pop("Record")
    with refused(r"rank 2: data of rank 0 arrived, but cannot be rebuilt.*Record"):
        gather(data)
    if rank() == 2:
        globals()["Record"] = hidden
    assert len(gather(data)) == 1
    with counting_collectives() as count:
        gather(data)
        assert count() == 1


@pytest.mark.ranks(2)
def test_a_sampler_that_fails_on_one_rank():
    with refused("rank 0: ZeroDivisionError"):
        list(prepare(DataLoader(range(3), sampler=Drawn(lambda: [1 // rank()]))))
    assert gathered(numbers(3, 1)) == [0, 1, 2]


@pytest.mark.ranks(2)
def test_ranks_in_different_loaders():
    loaders = numbers(4, 1), numbers(4, 1)
    for batches in zip(*loaders, strict=True):
        with refused("rank 0: gather_for_metrics at step . of pass .*rank 1: "):
            gather_for_metrics(batches[rank()], loader=loaders[rank()])


@pytest.mark.ranks(2)
def test_a_result_too_large_for_its_receiver_is_refused(monkeypatch):
    monkeypatch.setattr(settings, "max_bytes", lambda: [10**9, 1000][rank()])
    with refused("too large.*1,600 bytes.*limit is 1,000.*GATHERLIB_MAX_BYTES"):
        gather(torch.ones(200))
    assert (gather(torch.ones(200), dst=0) is None) == (rank() == 1)
    with refused("too large"):  # Only padding makes it so.
        gather(torch.ones([(100, 1), (1, 100)][rank()]), pad_value=0)


@pytest.mark.ranks(3)
@pytest.mark.slow
def test_a_long_wait_is_logged_with_the_ranks_awaited(monkeypatch, caplog):
    monkeypatch.setattr(waiting, "LOG_EVERY_SECONDS", 0.3)
    gather(0)
    time.sleep(1.5 if rank() == 1 else 0)
    assert gather(rank()) == [0, 1, 2]
    assert rank() == 1 or sum(line.endswith("s for rank 1.") for line in caplog.messages) >= 2


@pytest.mark.parametrize("source", ["variable", "group"])
def test_the_default_timeout(source):
    def body():
        if source == "variable":
            os.environ["GATHERLIB_TIMEOUT"] = "0.5"
            settings.timeout.cache_clear()
        else:
            torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5))
        time.sleep(600 if rank() == 1 else 0)
        with refused("rank 1"):
            list(numbers(3, 1))
        with refused("failed earlier.*rank 1"):
            gather(0)

    run_on_ranks(3, body, limit=20, silent=[1])


@pytest.mark.slow
def test_a_rank_that_died_earlier_is_named():
    def body():
        gather(0)
        if rank() == 2:
            time.sleep(0.2)
            os._exit(1)
        time.sleep(0.5)
        with refused("lost contact with rank 2"):
            gather(0)

    run_on_ranks(4, body, limit=20, silent=[2])


def test_a_rank_that_dies_within_a_large_transfer():
    def body():
        if rank() == 1:
            gatherlib.init().transfer = lambda *_: os._exit(1)
        with refused("lost contact.*rank 1"):
            gather(torch.ones(1_000_000))

    run_on_ranks(2, body, limit=20, silent=[1])


@pytest.mark.parametrize("text", ["soon", "-1", "0"])
def test_a_bad_setting_is_named(text, monkeypatch):
    monkeypatch.setenv("GATHERLIB_TIMEOUT", text)
    with refused("GATHERLIB_TIMEOUT must be a positive number"):
        settings.timeout.__wrapped__()


@pytest.mark.slow
def test_scripts_exit_cleanly_after_their_last_gather(tmp_path):
    assert "all exits are clean" in run(sys.executable, "tests/scripts/exits.py", 100, tmp_path)


@pytest.mark.slow
def test_ctrl_c_ends_a_waiting_rank():
    script = (
        "import gatherlib, time; world = gatherlib.init(); gatherlib.gather(0); print(flush=True);"
        "time.sleep(600 * world.rank); gatherlib.gather(0)"
    )
    job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    waiter, sleeper = (
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=job | {"RANK": own},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        for own in "01"
    )
    try:
        waiter.stdout.readline()
        time.sleep(0.5)
        waiter.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in waiter.communicate(timeout=20)[1]
        assert waiter.returncode == -signal.SIGINT
    finally:
        for process in (waiter, sleeper):
            process.kill()
            process.communicate()


@pytest.mark.slow
def test_memory_and_handles_stay_flat():
    scale = 1 if os.environ.get("GATHERLIB_LONG_TESTS") else 20

    def usage(steps, passes):
        loader = numbers(2 * steps + 1, 1)
        mean = Mean(loader)
        for batch in loader:
            gather_for_metrics({"x": batch * torch.ones(1, requires_grad=True), "t": [str(batch)]})
            mean.add(batch.sum(), 1)
        for _ in range(passes):
            collected(prepare(DataLoader(range(5), 2, shuffle=True)))
        gc.collect()
        process = psutil.Process()
        handles = process.num_fds(), process.num_threads(), threading.active_count()
        return handles, len(gc.get_objects()), process.memory_info().rss

    def body():
        before, after = usage(2000, 20), usage(100_000 // scale, 1000 // scale)
        assert after[0] == before[0] and after[1] - before[1] < 100 and after[2] - before[2] < 15e6

    run_on_ranks(2, body, limit=900)


FRAMES = b"".join(
    wire.encode(b"header %d" % i, [b"data"], False, False).ljust(64, b"\0") for i in range(3)
)
DAMAGE = st.tuples(st.integers(0, 400), st.dictionaries(st.integers(0, 400), st.integers(0, 255)))


def damaged(original, damage):
    length, changes = damage
    return bytes(changes.get(at, byte) for at, byte in enumerate(original))[:length]


@given(DAMAGE)
def test_the_decoder_refuses_damage_or_is_right(damage):
    try:
        need, frames = wire.decode(damaged(FRAMES, damage), 3)
    except GatherError:
        return
    assert need <= 64
    assert [bytes(frame.header) for frame in frames] == [
        b"header %d" % i for i in range(len(frames))
    ]


@given(DAMAGE)
def test_damaged_records_are_never_unpickled(damage):
    rows = ["text", {"x": 1.5}, list(range(40))]
    (original,), _ = pickled.dump(rows)
    buffer = damaged(original, damage)
    if buffer == original:
        assert pickled.load([buffer]) == rows
    else:
        with refused("damaged"):
            pickled.load([buffer])


@pytest.mark.ranks(2)
def test_loaders_and_means_that_look_alike_are_not_mixed():
    loaders = [numbers(4, 1), numbers(4, 1)]
    with refused("not making the same call.*loader"):
        list(loaders[rank()])
    means = [Mean(loaders[0]), Mean(loaders[0])]
    for _ in loaders[0]:
        means[0].add(1, 1), means[1].add(100, 1)
    with refused("Mean without a name.*no. 1.*no. 2.*by=.*name="):
        means[rank()].compute()


@pytest.mark.ranks(2)
def test_a_rank_without_the_memory_for_the_result_tells_the_others():
    data = torch.empty(50_000_000)
    if rank() == 1:
        room = psutil.Process().memory_info().vms + 100_000_000
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
    with refused("rank 1: .*MemoryError"):
        gather(data)
    assert gather(rank()) == [0, 1]


def test_errors_can_be_told_apart_by_class():
    def body():
        for bad in (lambda: gather(1, dst=9), lambda: gather(1, timeout=-rank() or None)):
            with pytest.raises(gatherlib.ArgumentError) as caught:
                bad()
            assert isinstance(caught.value, ValueError) and isinstance(caught.value, GatherError)
        for differing in (
            lambda: gather({rank(): 1}),
            lambda: gather(1, dst=rank()),
            lambda: list(numbers(3 + rank(), 1)),
        ):
            with pytest.raises(gatherlib.RankMismatchError):
                differing()
        time.sleep(600 * rank())
        with pytest.raises(gatherlib.RankLostError):
            gather(1, timeout=0.2)

    run_on_ranks(2, body, limit=20, silent=[1])


@pytest.mark.slow
@pytest.mark.parametrize("trial", range(5))
def test_a_rank_that_is_killed_in_the_middle_of_a_transfer(trial):
    def body():
        data = torch.ones(50_000_000 if rank() else 1)
        world = gatherlib.init()
        transfer = world.transfer

        def dying(*arguments):
            threading.Timer(0.005 * (trial + 1), os.kill, (os.getpid(), signal.SIGKILL)).start()
            transfer(*arguments)
            time.sleep(60)

        world.transfer = dying if rank() else transfer
        with refused("lost contact.*rank 1"):
            gather(data), gather(data)

    run_on_ranks(2, body, limit=10, silent=[1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Mapped, lambda *parts: Stream(map(*parts[::-1]))])
def test_a_loading_error_before_a_barrier_is_named_on_the_other_ranks(kind):
    def body():
        dataset = kind(range(100 * rank(), 100 * rank() + 12), lambda i: i + 0 // (i - 106))
        try:
            gathered(prepare(DataLoader(dataset, 2), sharded=True))
        except ZeroDivisionError:
            torch.distributed.barrier()
        except gatherlib.GatherError as error:
            return str(error)

    messages = run_on_ranks(3, body, limit=10, silent=[1])
    cause = "Rank 1 could not load a batch, and has not gone on" if kind is Mapped else "rank 1"
    assert f"{cause}: ZeroDiv" in str(messages)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_loading_error_that_the_script_gets_over_is_taken_back(monkeypatch):
    monkeypatch.setattr(waiting, "_NOTE_STANDS_SECONDS", 0.1)
    batches = iter(prepare(DataLoader(Mapped(range(4), lambda i: 1 // (i - 1)))))
    with pytest.raises(ZeroDivisionError) if rank() else nullcontext():
        next(batches)
    assert len(list(batches)) == 1
    time.sleep(2.5 * rank())
    assert gather(rank()) == [0, 1]
