"""Results in a folder. docs/long-evaluations.md describes the format.

A Collector's `store` has `scan` find what the folder holds, and a `writer` add `batch_files` and
`metadata` to it. `sums_store` keeps sums in the same files. `results` reads a folder later, and
`parquet` exports it.
"""

from importlib.util import find_spec

from gatherlib.errors import GatherError

if find_spec("pyarrow") is None:
    raise GatherError("Results in a folder need pyarrow. Install gatherlib's `disk` extra.")
