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
CHARTED = {
    "collector_small": "Small batches through Collector",
    "small": "Five tensors at each step",
    "ragged": "Ragged ids and strings at each step",
    "large": "35 MB at each step",
    "single": "One tensor at each step",
    "collection": "Computing ten metrics",
    "scalars": "Summing twelve scalars",
    "skewed": "Generation through map_batches",
    "classifier": "DistilBERT, end to end",
    "dict_stream": "Reading a stream of small dicts",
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
        for peer in (name for name in times if name not in ("gatherlib", "floor")):
            yield row, peer, times[peer][1] / times["gatherlib"][1]


def table(rows):
    def spelled(quartiles):
        low, median, high = quartiles
        return f"{median * 1e3:,.1f} ±{(high - low) / 2 / median:.0%}"

    lines = ["| Work | Ranks | gatherlib, ms | Peer | Peer, ms | Floor, ms | Ratio |"]
    lines.append("|---|---|--:|---|--:|--:|--:|")
    for row, peer, ratio in comparisons(rows):
        times = row["times"]
        floor = f"{times['floor'][1] * 1e3:,.1f}" if "floor" in times else ""
        cells = [row["work"], JOBS[row["job"]], spelled(times["gatherlib"]), peer]
        cells += [spelled(times[peer]), floor, f"**{ratio:.2f}**"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(rows, path):
    from matplotlib import pyplot

    first_peers = {}
    for row, peer, ratio in comparisons(rows):
        if row["job"] == "gloo2" and row["case"] in CHARTED:
            first_peers.setdefault(row["case"], (ratio, f"{CHARTED[row['case']]} ({peer})"))
    ratios, labels = zip(*sorted(first_peers.values()), strict=True)
    _, axes = pyplot.subplots(figsize=(9, 4), layout="constrained")
    colours = ["#2a7ab0" if ratio >= 1 else "#c8553d" for ratio in ratios]
    drawn = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(
        drawn, [f"{ratio:.3g}" if ratio >= 100 else f"{ratio:.2g}" for ratio in ratios], padding=3
    )
    axes.set(
        xscale="log",
        xlabel="times as fast as the peer, on two Gloo ranks",
        xlim=(min(ratios) / 3, 3 * max(ratios)),
    )
    axes.axvline(1, color="black", linewidth=0.8)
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
