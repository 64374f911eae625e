"""The unpatched package on a second device. `launch/test-gpu.sh` runs the scenarios on CUDA."""

import os
import sys
import time
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import gatherlib
from gatherlib import Collector, Mean, accumulate, gather, gather_for_metrics, prepare, settings
from gatherlib.exchange import device_wire
from gatherlib.groups.torch_group import GlooBeside

import second_device
from device_scenarios import SCENARIOS
from ranks import free_port, rank, refused, run, run_on_ranks
from samples import Drawn, Mapped, flat, gathered, numbers
from second_device import counts, machine

pytestmark = pytest.mark.slow

GROUPS = ["device only", "with gloo", "no host channel"]


def on_devices(body, group="device only", size=3, uuid=lambda rank: rank, **options):
    """Run `body(world)` in a group that the script has made, as Accelerate or Lightning would."""

    def start(number, store):
        second_device.install(uuid(number))
        second_device.Strict.takes_host_data = group == "with gloo"
        if group == "no host channel":  # One rank's wish is enough.
            os.environ["GATHERLIB_GLOO_RANKS"] = "1" if number else "256"
            settings.gloo_ranks.cache_clear()
        backend = "cpu:gloo," * (group == "with gloo") + "acme:strict"
        dist.init_process_group(backend, f"file://{store}", rank=number, world_size=size)

    return run_on_ranks(size, lambda: body(gatherlib.init()), start=start, **options)


@contextmanager
def counting():
    counts.clear()
    seen = {}
    yield seen
    seen.update({name: count for name, count in counts.items() if count and name != "bytes"})


@pytest.mark.parametrize("group", GROUPS)
def test_the_scenarios(group):
    on_devices(lambda world: [scenario(world) for scenario in SCENARIOS.values()] and None, group)


@pytest.mark.parametrize("group", GROUPS[:2])
@pytest.mark.parametrize("number_of_fields", [1, 30])
def test_a_steady_gather_is_one_collective_and_nothing_else(group, number_of_fields):
    def body(world):
        dtypes, costs = [torch.bool, torch.int64, torch.bfloat16], []
        for batch in numbers(25, 2):
            data = {n: batch.to(world.device, dtypes[n % 3]) for n in range(number_of_fields)}
            with counting() as seen:
                gather_for_metrics(data | {"text": ["a"] * len(batch), "cpu": batch})
            costs.append(seen)
        assert costs[1:] == [{"collective": 1}] * 4

    on_devices(body, group)


def test_only_dst_or_very_uneven_sizes_leave_the_all_gather():
    def body(world):
        small, large = torch.ones(9, device=world.device), torch.ones(1 << 22, device=world.device)
        gather(large)
        with counting() as seen:
            gather(small, dst=0)
        assert seen == ({"send": 1} if world.rank else {"receive": 5})
        with counting() as seen:
            assert len(gather(large if world.rank == 2 else small)) == 45 + len(large)
        assert seen == {"collective": 2} and counts["bytes"] < 1.01 * large.nbytes

    on_devices(body, size=6)


def test_passes_sharded_steps_windows_and_adds_do_not_wait_for_the_device():
    def body(world):
        value = torch.ones(2, device=world.device)
        with counting() as seen:
            own = DataLoader(range(9 * rank(), 9 * rank() + 3 + rank()), shuffle=True)
            assert sum(window.samples for window in accumulate(prepare(own, sharded=True), 2)) == 12
            loader = numbers(2000, 2)
            results, mean = Collector(loader), Mean(loader)
            for _ in loader:
                results.add(value), mean.add(value, value)
        assert seen == {} and results.gather().sum() == 2000 and mean.compute() == 1

    on_devices(body)


def test_without_a_host_channel_the_copies_stay_off_the_models_stream():
    def body(world):
        gather(torch.ones(1, device=world.device))
        with counting() as seen:
            gather(torch.ones(1, device=world.device))
        assert seen == {"collective": 2, "to device": 1, "to host": 1}
        with counting() as seen:
            gather(torch.ones(1_000_000))
        assert not seen.keys() & {"send", "receive", "on the main thread"}

    on_devices(body, "no host channel")


def test_a_gloo_that_cannot_connect_on_one_rank_sends_all_to_the_device(monkeypatch):
    monkeypatch.setattr(gatherlib.groups.gloo, "_DIALLING", gatherlib.groups.gloo._DIALLING / 20)

    def body(world):
        if world.rank == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        assert gather(world.rank) == [0, 1, 2] and world.prefers_collectives

    on_devices(body)


@pytest.mark.parametrize("group", ["device only", "no host channel"])
def test_a_rank_that_is_early_for_the_results_has_queued_nothing_for_a_watchdog(group):
    def body(world):
        loader = numbers(3, 1)
        results = Collector(loader)
        for batch in loader:
            results.add(batch)
        time.sleep(600 * (world.rank == 2))
        with counting() as seen, refused("timed out after 0.5 s waiting for rank 2"):
            results.gather(timeout=0.5)
        assert seen == {}

    on_devices(body, group, silent=[2], limit=20)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("is_first", [True, False])
def test_every_wait_obeys_the_timeout(group, is_first):
    def body(world):
        data = torch.ones(1, device=world.device)
        if not is_first:
            gather(data)
        time.sleep(600 * (world.rank == 2))
        with pytest.raises(gatherlib.RankLostError):
            gather(data, timeout=0.5)
        with refused("failed earlier"):
            gather(data)

    on_devices(body, group, silent=[2], limit=20)


def test_a_lack_of_device_memory_on_one_rank_is_an_error_on_all():
    def body(world):
        small, large = (torch.ones(size, device=world.device) for size in (1, 1000))
        gather(small)
        machine.is_out_of_memory = world.rank == 1
        with refused("rank 1: OutOfMemoryError"):
            gather(large)
        with refused("rank 1: .*out of memory.*Free some memory"):
            gather(large.view(10, 100).T)
        machine.is_out_of_memory = False
        assert len(gather(large)) == 3000

    on_devices(body)


def test_a_failure_in_the_middle_of_a_gather_ends_on_all_ranks(monkeypatch):
    def body(world):
        gather(0)
        if world.rank == 1:
            monkeypatch.setattr(
                gatherlib.payload.codecs.dense, "allocate", Mock(side_effect=MemoryError)
            )
        with pytest.raises(gatherlib.RankLostError, match=r"[Rr]ank \d"):
            gather(torch.ones(1_000_000))
        with refused("failed earlier"):
            gather(0)

    on_devices(body, limit=20)


def test_a_result_on_the_device_is_not_held_against_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(settings, "max_bytes", lambda: 10_000)
    sizes = on_devices(lambda world: len(gather(torch.ones(9000, device=world.device))))
    assert list(sizes.values()) == [27_000] * 3


@pytest.mark.parametrize("group", GROUPS)
def test_two_ranks_on_one_device_are_named(group):
    def body(world):
        with refused("Ranks 0, 2 are on one device.*'gloo'"):
            gather(torch.ones(1, device=world.device))

    on_devices(body, group, uuid=lambda rank: rank % 2)


def test_the_devices_generator_is_shared_and_resumed(tmp_path):
    def shuffled():
        order = Drawn(lambda: sorted(range(9), key=lambda _: second_device.draw()))
        return prepare(
            DataLoader(
                Mapped(range(9), lambda i: 1000 * i + second_device.draw()), 2, sampler=order
            )
        )

    def body(world, stop):
        torch.manual_seed(world.rank + 5 * (stop is None))
        assert sorted(row // 1000 for row in gathered(shuffled())) == list(range(9))
        loader = shuffled()
        results = Collector(loader, folder=tmp_path / str(stop != 9), resume="a")
        for _, batch in zip(range(stop or 9), loader, strict=False):
            results.add(batch)
        return results.gather(partial=True).tolist()

    whole = on_devices(lambda world: body(world, 9), size=2)[0]
    on_devices(lambda world: body(world, 1), size=2)
    assert on_devices(lambda world: body(world, None))[0] == whole


def test_a_default_device_does_not_disturb_the_shuffle():
    def body(world):
        want = gathered(prepare(DataLoader(range(9), 2, shuffle=True)))
        torch.manual_seed(world.rank)
        torch.set_default_device(world.device)
        assert gathered(prepare(DataLoader(range(9), 2, shuffle=True))) == want

    on_devices(body)


def launched(body, size=3, uuid=lambda rank: rank, **options):
    """Run `body` on ranks that have a launcher's variables, and no group yet."""
    port = free_port()

    def start(number, store):
        os.environ["MASTER_PORT"] = port
        if uuid(number) is not None:
            second_device.install(uuid(number))
            second_device.Strict.takes_host_data = True

    return list(run_on_ranks(size, body, start=start, **options).values())


@pytest.mark.parametrize(
    "uuid, backend",
    [
        (lambda rank: rank, "gloo+strict"),
        (lambda rank: 0, "gloo"),
        (lambda rank: rank or None, "gloo"),
    ],
)
def test_init_agrees_on_one_back_end(uuid, backend):
    def body():
        world = gatherlib.init()
        return world.backend, gather(torch.ones(1, device=world.device)).tolist()

    assert launched(body, uuid=uuid) == [(backend, [1, 1, 1])] * 3


def test_init_refuses_a_back_end_that_cannot_work():
    def body():
        with refused("Ranks 0-2 are on one device"):
            gatherlib.init("strict")

    launched(body, uuid=lambda rank: 0)


@pytest.mark.parametrize(
    "selected, allocated, want", [(0, {}, [0, 1, 2]), (0, {0: 9}, [0, 0, 0]), (3, {}, [3, 3, 3])]
)
def test_each_rank_gets_its_own_device_unless_the_script_has_chosen(selected, allocated, want):
    def body():
        machine.devices, machine.allocated = 4, allocated
        torch.accelerator.set_device_index(selected)
        return gatherlib.init("gloo").device.index

    assert sorted(launched(body)) == want


def test_a_group_is_adopted_without_a_rank_variable_and_a_later_selection_is_seen():
    def start(number, store):
        second_device.install("one host")
        machine.devices = 8
        del os.environ["RANK"]  # As under Lightning's launcher
        dist.init_process_group("acme:strict", f"file://{store}", rank=number, world_size=3)

    def body():
        assert gathered(numbers(5, 2)) == list(range(5))
        assert gatherlib.init().direct_device.index == rank()
        torch.accelerator.set_device_index(7 - rank())
        assert gatherlib.init().direct_device.index == 7 - rank()

    run_on_ranks(3, body, start=start)


def test_some_ranks_can_have_a_channel_without_the_others():
    def body(world):
        if world.rank:
            own = torch.full((1,), world.rank, device=world.device)
            got = gather(own, group=GlooBeside(dist.group.WORLD, [1, 2]))
            assert got.tolist() == [1, 2] and got.device == world.device

    on_devices(body)


def test_the_group_that_init_made_is_destroyed_at_exit():
    script = (
        "import atexit, torch.distributed as dist, gatherlib;"
        "atexit.register(lambda: print('is left:', dist.is_initialized())); gatherlib.init()"
    )
    variables = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert "is left: False" in run(sys.executable, "-c", script, **variables)


@pytest.mark.parametrize("elements, collectives", [(1000, 1), (100_000, 2)])
def test_the_cost_on_1024_ranks(elements, collectives):
    link = Mock(device=torch.device("meta"))
    group = Mock(rank=0, size=1024, device_link=lambda _: link)
    targets = [
        list(torch.empty(2, elements // 2, dtype=torch.uint8, device="meta")) for _ in range(1024)
    ]
    device_wire.deliver(group, targets[0], [elements] * 1024, targets, None, None)
    assert [name for name, _, _ in link.mock_calls] == ["gather_tensors"] * collectives
    assert (
        sum(flat([len(x) for x in arguments] for _, arguments, _ in link.mock_calls))
        == 1025 * elements
    )
