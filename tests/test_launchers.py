"""Real launchers and real back ends. A missing one is a failure."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from ranks import ROOT, free_port, run, torchrun

pytestmark = pytest.mark.slow

EXACT = "tests/scripts/exact.py"


def on_two_nodes(launch):
    with ThreadPoolExecutor() as pool:
        return "".join(pool.map(launch, range(2)))


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "deepspeed", "mpiexec"])
def test_one_script_under_every_launcher(launcher):
    backend = "mpi" if launcher == "mpiexec" else "gloo"
    variables = {"MASTER_PORT": free_port(), "ACCELERATE_USE_CPU": "true"}
    assert run(f"launch/{launcher}.sh", EXACT, 2, backend, **variables).count("is exact") == 2


def test_mpiexec_with_a_meeting_point_sets_up_torch_distributed():
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "RANKS": "3"}
    assert run("launch/mpiexec.sh", EXACT, 3, "gloo", **variables).count("is exact") == 3


@pytest.mark.parametrize("prefix", ["SLURM", "OMPI"])
def test_the_variables_of_slurm_and_open_mpi(prefix):
    port = free_port()

    def launch(rank):
        variables = {
            "SLURM": {"SLURM_PROCID": rank, "SLURM_NTASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.1"},
            "OMPI": {
                "OMPI_COMM_WORLD_RANK": rank,
                "OMPI_COMM_WORLD_SIZE": 2,
                "MASTER_ADDR": "127.0.0.1",
            },
        }[prefix]
        return run(sys.executable, "-m", "gatherlib", "check", MASTER_PORT=port, **variables)

    assert "exact: 9 samples" in on_two_nodes(launch)


@pytest.mark.parametrize(
    "size, scenarios",
    [
        (3, ["subgroups", "mismatch", "early_exit"]),
        (2, ["huge"]),
        (3, ["late"]),
        (2, ["fails_first"]),
        (2, ["load_error"]),
    ],
)
def test_mpi(size, scenarios):
    output = run("mpiexec", "-n", size, sys.executable, "tests/scripts/mpi.py", *scenarios)
    assert output.count("is done") == size


def test_mpi_ends_a_job_with_a_stopped_rank():
    command = ["mpiexec", "-n", 3, sys.executable, "tests/scripts/mpi.py", "stopped"]
    assert run(*command, expect=None, timeout=60).count("is done") == 2


def test_check_reports_and_fails_on_a_fault():
    output = run("launch/deepspeed.sh", "--module", "gatherlib", "check", MASTER_PORT=free_port())
    for expected in ("rank 1  host", "device cpu  back end gloo", "exact:", "latency", "bandwidth"):
        assert expected in output
    assert "has 1 ranks, not 2" in run("gatherlib", "check", "--ranks", 2, expect=1)
    lonely = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert "could not join" in run("gatherlib", "check", "--timeout", 1, expect=1, **lonely)
    # As if mpi4py were built on another MPI than the launcher's
    foreign = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2}
    assert "the mpi group has 1" in run("gatherlib", "check", expect=1, **foreign)


def test_accelerates_own_tests_except_join_pass_with_the_class_swapped():
    output = run(*torchrun(2), "tests/scripts/shipped.py", ACCELERATE_USE_CPU="true")
    assert output.count("other tests pass") == 2


@pytest.mark.parametrize("interface", ["through_deepspeed", "through_accelerate"])
def test_zero(interface):
    command = ["launch/deepspeed.sh", "tests/scripts/zero.py", interface, 1, 2, 3]
    assert run(*command, MASTER_PORT=free_port()).count("ZeRO is exact") == 2


@pytest.fixture
def two_hosts():
    """Two network namespaces joined by a cable. Yields the command prefix for each."""
    names = [f"gl{os.getpid()}-{node}" for node in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        assert not os.environ.get("CI"), "CI needs `ip netns`"
        pytest.skip("network namespaces need root and iproute2")
    try:
        run("ip", "netns", "add", names[1])
        ends = ["eth0", "netns", names[0], "type", "veth", "peer", "eth0", "netns", names[1]]
        run("ip", "link", "add", *ends)
        for node, name in enumerate(names):
            run("ip", "-n", name, "address", "add", f"10.77.0.{node + 1}/24", "dev", "eth0")
            for link in ("eth0", "lo"):
                run("ip", "-n", name, "link", "set", link, "up")
        # Each host gets a /tmp/private and a /dev/shm that the other cannot see.
        private = 'mount -t tmpfs none /dev/shm && mount -t tmpfs none "$TMPDIR" && exec "$@"'
        yield [["ip", "netns", "exec", name, "sh", "-c", private, "sh"] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.parametrize("launcher", ["compose", "accelerate", "deepspeed"])
def test_two_hosts_with_no_shared_folder(launcher, two_hosts, tmp_path):
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    (tmp_path / "hostfile").write_text("node0 slots=1\nnode1 slots=1\n")
    (tmp_path / "private").mkdir()

    def launch(node):
        service = services[f"node{node}"]
        command = service["command"]
        if launcher != "compose":
            command = [f"launch/{launcher}.sh", "--module", *command[2:]]
        variables = service["environment"] | {
            "MASTER_ADDR": "10.77.0.1",
            "GLOO_SOCKET_IFNAME": "eth0",
            "TMPDIR": tmp_path / "private",
            "HOSTFILE": tmp_path / "hostfile",
            "ACCELERATE_USE_CPU": "true",
        }
        return run(*two_hosts[node], *command, timeout=120, **variables)

    assert "exact: 9 samples" in on_two_nodes(launch)


def test_a_cut_link_is_an_error_on_both_hosts(two_hosts, tmp_path):
    script = (
        "import gatherlib, os; world = gatherlib.init(); gatherlib.gather(0); gatherlib.gather(0);"
        "os.system('sleep 1; ip link set eth0 down' if world.rank else 'sleep 2');"
        "gatherlib.gather(0, timeout=2)"
    )

    def launch(node):
        variables = {"RANK": node, "WORLD_SIZE": 2, "MASTER_ADDR": "10.77.0.1", "TMPDIR": tmp_path}
        command = [*two_hosts[node], sys.executable, "-c", script]
        return run(*command, expect=1, timeout=60, GLOO_SOCKET_IFNAME="eth0", **variables)

    output = on_two_nodes(launch)
    assert "waiting for rank 0" in output and "waiting for rank 1" in output
