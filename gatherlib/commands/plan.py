"""`gatherlib plan`: how many steps make one epoch."""

import argparse
import json
import pkgutil
import runpy
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from gatherlib.errors import ArgumentError
from gatherlib.planning import plan_dataset, plan_samples
from gatherlib.planning.packing import PACKINGS

_LABELS = {
    "sequences": "sequences",
    "tokens_kept": "tokens kept",
    "tokens_dropped": "tokens dropped",
    "batches_per_epoch": "batches per device and epoch",
    "fillers": "filler batches per epoch",
    "steps_per_epoch": "steps per epoch",
    "total_steps": "total steps",
    "last_window": "batches in the last window",
    "rows": "len(dataset) would claim: sequences",
    "steps_per_epoch_by_rows": "len(dataset) would claim: steps per epoch",
    "empty_rows_skipped": "empty rows skipped",
}


def register(commands: Any) -> None:
    summary = "count the steps in one epoch of a packed data set"
    parser = commands.add_parser("plan", help=summary, description=f"{summary.capitalize()}.")
    parser.set_defaults(run=run)
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--dataset", help="a JSON Lines, CSV, Parquet or text file, a folder, or a hub name")
    source("--samples", type=int, metavar="N", help="plan for so many sequences, without data")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")

    data = parser.add_argument_group("data").add_argument
    data("--tokenizer", help="a name or a folder")
    data("--split", default="train", help="default: train")
    data("--name", help="the configuration of a hub data set")
    data("--column", help="of texts or of chats (default: messages, or else text)")
    data("--formatter", metavar="FILE.py:FUNCTION", help="makes a row's text; or MODULE:FUNCTION")
    data("--keep-empty-rows", action="store_true", help="count the blank lines of a text file")

    pack = parser.add_argument_group("packing").add_argument
    pack("--seq-length", type=int, metavar="N")
    pack("--packing", choices=PACKINGS, default="none", help="as in trl (default: none)")
    old = "for constant-length (default: %(default)s)"
    pack("--num-of-sequences", type=int, default=1024, metavar="N", help=old)
    pack("--chars-per-token", type=float, default=3.6, metavar="X", help=old)

    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a progress bar (default: on a terminal)",
    )
    steps = parser.add_argument_group("steps").add_argument
    steps("--batch-size", type=int, default=1, metavar="N", help="per device (default: 1)")
    for name in ("--devices", "--accumulation-steps", "--epochs"):
        steps(name, type=int, default=1, metavar="N", help="default: 1")
    steps("--drop-last", action="store_true", help="drop a last batch that is short")
    steps("--tail", choices=["flush", "carry", "drop"], default="flush", help="default: flush")


def run(options: argparse.Namespace) -> None:
    result = _from_samples(options) if options.dataset is None else _from_dataset(options)
    if options.json:
        print(json.dumps(result, indent=2))
        return
    shown = [key for key in _LABELS if result.get(key) or (key in result and "empty" not in key)]
    width = max(len(_LABELS[key]) for key in shown)
    for key in shown:
        print(f"{_LABELS[key]:{width}}  {result[key]:>15,}")


def _from_samples(options: argparse.Namespace) -> dict[str, int]:
    if options.packing != "none":
        raise ArgumentError("--samples counts sequences after packing. Leave --packing out.")
    names = ("batch_size", "drop_last", "epochs", "tail")
    shared = {name: getattr(options, name) for name in names}
    plan = plan_samples(
        options.samples, options.accumulation_steps, ranks=options.devices, **shared
    )
    return {"sequences": options.samples, **asdict(plan)}


def _from_dataset(options: argparse.Namespace) -> dict[str, int]:
    if options.tokenizer is None or options.seq_length is None:
        raise ArgumentError("--dataset needs --tokenizer and --seq-length.")
    ours = ("run", "json", "samples", "local_rank")
    arguments = {name: value for name, value in vars(options).items() if name not in ours}
    arguments["formatter"] = options.formatter and _load_function(options.formatter)
    return asdict(plan_dataset(**arguments))


def _load_function(name: str) -> Callable[[Any], Any]:
    place, _, function = name.rpartition(":")
    sys.path.append(".")
    try:
        found = (
            runpy.run_path(place)[function] if place.endswith(".py") else pkgutil.resolve_name(name)
        )
    except (AttributeError, ImportError, KeyError, OSError, ValueError) as error:
        raise ArgumentError(
            f"--formatter {name} was not found ({error!r}). "
            "Write FILE.py:FUNCTION or MODULE:FUNCTION."
        ) from error
    return found  # type: ignore[no-any-return]
