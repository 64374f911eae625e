"""`gatherlib audit`, on a script that knows nothing of it."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ranks import free_port, run, torchrun

pytestmark = pytest.mark.slow
SCRIPT = "tests/scripts/audited.py"
AUDIT = ["-m", "gatherlib", "audit"]


@pytest.mark.parametrize("launcher", ["torchrun", "no group", "mpiexec"])
def test_it_finds_what_is_repeated_missed_and_uneven(launcher):
    start = ["mpiexec", "-n", 2, sys.executable] if launcher == "mpiexec" else torchrun(2)
    output = run(*start, *AUDIT, "--json", SCRIPT, launcher, expect=1)
    padded, dropped, uneven, stream, parts = json.loads(re.search('{"ranks.*', output)[0])[
        "loaders"
    ]
    assert re.fullmatch(r"tests/scripts/audited.py:\d+", padded["loader"])
    assert (padded["samples"], padded["drawn"], padded["repeated"]) == (37, 38, [0])
    assert len(dropped["missed"]) == 5 and dropped["fix"].startswith("Remove drop_last")
    assert (uneven["steps"], len(uneven["findings"])) == ([4, 3], 1)
    assert stream["drawn"] == 74 and "10 batches were drawn on more" in stream["findings"][0]
    assert (parts["samples"], parts["drawn"], parts["findings"]) == (20, 20, [])


def test_a_clean_script_passes_and_computes_what_it_did():
    plain, audited = (run(*torchrun(2), *how, SCRIPT, "clean") for how in ([], AUDIT))
    numbers = [sorted(re.findall(r"\[\[.*?]]|0\.\d{9,}", text)) for text in (plain, audited)]
    assert numbers[0] == numbers[1] and len(numbers[0]) == 4
    assert (
        "20 samples in the data set, 20 drawn" in audited and "not what the script cuts" in audited
    )


def test_it_does_not_hang_when_the_script_fails_on_another_rank():
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def start(rank):
        return run(sys.executable, *AUDIT, SCRIPT, "fail", expect=1, timeout=60, RANK=rank, **job)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(start, range(2))
    assert "failed on rank 1" in first and "ZeroDivisionError" in second
