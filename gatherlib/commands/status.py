"""`gatherlib status`: what a results folder holds, also while a job is writing to it."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    summary = "say how much of a results folder is done, and whether a job is writing to it"
    parser = commands.add_parser("status", help=summary, description=summary)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from gatherlib.storage.status import Progress, statuses

    found = statuses(options.folder.expanduser())
    if options.json:
        print(json.dumps(list(map(asdict, found))))
        return
    for status in found:
        share = f" ({status.done * 100 // status.total}%)" if status.total else ""
        print(status.folder)
        print(f"  key      {'none' if status.key is None else repr(status.key)}")
        print(f"  done     {Progress(status.done, status.total, status.unit)}{share}")
        print(f"  writing  {'a job is writing now' if status.is_being_written else 'no job'}")
