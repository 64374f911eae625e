"""Runs gatherlib beside its peers, and prints medians, spread and ratios.

python benchmarks/run.py [--jobs gloo2 mpi2] [--cases small ragged] [--write]
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
JOBS = {
    "gloo2": "2 Gloo",
    "gloo4": "4 Gloo",
    "gloo8": "8 Gloo",
    "mpi2": "2 MPI",
    "alone": "1",
    "nccl2": "2 NCCL",
}


def run_job(name, cases):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TOKENIZERS_PARALLELISM": "0"}
    if name.startswith("mpi"):
        launcher = ["mpiexec", "-n", name[-1], sys.executable]
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    elif name == "alone":
        launcher = [sys.executable]
        variables["TOKENIZERS_PARALLELISM"] = "true"
    else:
        launcher = ["torchrun", "--nproc_per_node", name[-1], "--master_addr", "127.0.0.1"]
        launcher += ["--master_port", port]
    with tempfile.NamedTemporaryFile() as output:
        command = [*launcher, HERE / "job.py", name, output.name, *cases]
        subprocess.run(command, env=os.environ | variables, check=True, stdout=sys.stderr)
        return json.load(output)


def comparisons(rows):
    """For each row and peer: the row, the peer's name, and its time over gatherlib's."""
    for row in rows:
        times = row["times"]
        for number, peer in enumerate(name for name in times if name not in ("gatherlib", "floor")):
            target = row["target"] if number == 0 else 1
            yield row, peer, times[peer][1] / times["gatherlib"][1], target


def table(rows):
    def spelled(quartiles):
        low, median, high = quartiles
        return f"{median * 1e3:,.1f} ±{(high - low) / 2 / median:.0%}"

    lines = ["| Work | Ranks | gatherlib, ms | Peer | Peer, ms | Floor, ms | Ratio | Target |"]
    lines.append("|---|---|--:|---|--:|--:|--:|---|")
    for row, peer, ratio, target in comparisons(rows):
        times = row["times"]
        floor = f"{times['floor'][1] * 1e3:,.1f}" if "floor" in times else ""
        goal = f"{target}{'' if ratio >= target else ', missed'}" if target else ""
        cells = [row["work"], JOBS[row["job"]], spelled(times["gatherlib"]), peer]
        cells += [spelled(times[peer]), floor, f"**{ratio:.2f}**", goal]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(rows, path):
    from matplotlib import pyplot

    bars = list(comparisons(rows))[::-1]
    _, axes = pyplot.subplots(figsize=(11, 0.27 * len(bars) + 1), layout="constrained")
    labels = [f"{row['work']} ({JOBS[row['job']]}; {peer})" for row, peer, _, _ in bars]
    ratios = [ratio for _, _, ratio, _ in bars]
    colours = ["#2a7ab0" if ratio >= 1 else "#c8553d" for ratio in ratios]
    drawn = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2g}" for ratio in ratios], padding=3, fontsize=8)
    axes.set(
        xscale="log", xlabel="times as fast as the peer", xlim=(min(ratios) / 3, 3 * max(ratios))
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(labelsize=8)
    axes.margins(y=0.01)
    pyplot.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS)[:-1])
    parser.add_argument("--cases", nargs="+", default=[], help="names of the case functions")
    parser.add_argument("--write", action="store_true", help="update the performance page")
    options = parser.parse_args()
    rows = [row for job in options.jobs for row in run_job(job, options.cases)]
    works = [row["work"] for row in rows]
    rows.sort(key=lambda row: works.index(row["work"]))
    print(table(rows))
    if options.write:
        page = HERE.parent / "docs/performance.md"
        page.write_text(
            re.sub(r"\| Work \| Ranks (.+\n)+", table(rows) + "\n", page.read_text(), count=1)
        )
        draw(rows, page.with_suffix(".png"))


if __name__ == "__main__":
    main()
