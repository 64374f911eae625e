"""The programs that users run, under a real launcher, and the package that they install."""

import re
import shutil
import subprocess
import sys
import time

import psutil
import pytest

import gatherlib

from ranks import ROOT, run, torchrun

pytestmark = pytest.mark.slow


def test_the_main_job():
    output = run(*torchrun(2), "launch/digits.py")
    assert re.search(r"samples +1797 +1797 +1798", output)
    assert "29/29" in output


@pytest.mark.parametrize(
    "example", sorted({x.stem for x in ROOT.glob("examples/*.py")} - {"answers"})
)
def test_the_examples(example):
    assert "on 2 ranks, equal to one process" in run(*torchrun(2), f"examples/{example}.py")


def test_sampled_answers_survive_a_kill_and_another_number_of_ranks(tmp_path):
    whole, broken, script = tmp_path / "whole", tmp_path / "broken", "examples/answers.py"
    run(sys.executable, script, whole)
    with subprocess.Popen([*torchrun(2), script, broken], cwd=ROOT) as launcher:
        while not list(broken.glob("*.arrow")):
            assert launcher.poll() is None
            time.sleep(0.02)
        for process in psutil.Process(launcher.pid).children():
            process.kill()
    assert 0 < len(gatherlib.Results(broken, partial=True)) < 72
    run(*torchrun(3), script, broken)
    lines = (broken / "answers.jsonl").read_text().splitlines()
    assert lines == (whole / "answers.jsonl").read_text().splitlines()
    assert len(lines) == 72 and len(set(lines)) > 48, "the samples of a prompt differ"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(source, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        if not (shutil.which("git") and (ROOT / ".git").exists()):
            pytest.skip("not a git checkout")
        requirement = f"git+{ROOT.as_uri()}"
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    script = (
        "import sys, gatherlib; print(gatherlib.__file__, gatherlib.gather([1]));"
        "assert not {'accelerate', 'deepspeed', 'mpi4py', 'transformers'} & set(sys.modules)"
    )
    output = run(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=str(site))
    assert f"{site}/gatherlib/__init__.py [1]" in output
    assert (site / "gatherlib" / "py.typed").exists()
