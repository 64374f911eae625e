"""Results in a folder. docs/long-evaluations.md describes the format."""

from importlib.util import find_spec

from gatherlib.errors import GatherError

if find_spec("pyarrow") is None:
    raise GatherError("Results in a folder need pyarrow. Install gatherlib's `disk` extra.")
