"""The `gatherlib` program: `audit`, `check`, `plan` and `status`. Each imports lazily."""

import argparse
import sys
from collections.abc import Sequence

from gatherlib.commands import audit, check, plan, status
from gatherlib.errors import GatherError


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="gatherlib", description="Exact distributed evaluation.")
    # The DeepSpeed launcher puts this before the script's own arguments.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (audit, check, plan, status):
        command.register(commands)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except GatherError as error:
        sys.exit(f"gatherlib: {error}")
