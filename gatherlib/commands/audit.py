"""`gatherlib audit`: is the number that this script prints wrong?"""

import argparse
import json
import runpy
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gatherlib.errors import ArgumentError

_CAVEAT = "The audit sees what the loaders drew, and not what the script cuts or adds later."


def register(commands: Any) -> None:
    summary = "run a script unchanged, and report the samples that its loaders repeat or miss"
    parser = commands.add_parser(
        "audit", help=summary, description=f"Under any launcher: {summary}. {_CAVEAT}"
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON; the script prints to stderr"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=600,
        help="seconds to wait for the other ranks' scripts to end (default: 600)",
    )
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from gatherlib.auditing.collecting import Collecting
    from gatherlib.auditing.findings import audit
    from gatherlib.auditing.recording import Recorder

    if not Path(options.script).is_file():
        raise ArgumentError(f"{options.script} is not a file. Name the Python script to audit.")
    recorder, collecting = Recorder(), Collecting(options.timeout)
    output = redirect_stdout(sys.stderr if options.json else sys.stdout)
    with output, collecting.watching(), recorder.watching():
        _run_script(options)
    reports = collecting.on_first_rank(recorder.report())
    if reports is None:
        return
    names = dict.fromkeys(name for report in reports for name in report)
    audits = [audit(name, [report.get(name) for report in reports]) for name in names]
    if options.json:
        loaders = list(map(asdict, audits))
        print(json.dumps({"ranks": len(reports), "loaders": loaders, "note": _CAVEAT}))
    else:
        print("\n\n".join(map(str, audits)) or "The script read no DataLoader.", end="\n\n")
        print(_CAVEAT)
    if any(x.findings for x in audits):
        sys.exit(1)


def _run_script(options: argparse.Namespace) -> None:
    # The DeepSpeed launcher gave this to us, and meant it for the script.
    local_rank = [] if options.local_rank is None else [f"--local_rank={options.local_rank}"]
    sys.argv = [options.script, *local_rank, *options.arguments]
    sys.path.insert(0, str(Path(options.script).resolve().parent))
    try:
        runpy.run_path(options.script, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
