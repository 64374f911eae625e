"""Results in a folder. docs/long-evaluations.md describes the format.

An open `folder` has `scan` find what it holds, and a `writer` add `batch_files` and `metadata`. It
is a Collector's `pass_store`, a `sums_store`, or the `item_store` of `map_batches`. Later, `status`
says how far it is, and `results` reads it, with `reordering`, or exports it as `tables`.
"""

from importlib.util import find_spec

from gatherlib.errors import GatherError

if find_spec("pyarrow") is None:
    raise GatherError("Results in a folder need pyarrow. Install gatherlib's `disk` extra.")
