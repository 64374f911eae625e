"""`map_batches`: one call for a whole job, made of a prepared loader and a Collector.

`call` chooses between two kinds of `jobs`: over `items`, or over a loader. `running` is the loop of
both, with its progress bar and its failures, and `repeats` notices seeds that are used twice.
"""

from gatherlib.mapping.call import map_batches

__all__ = ["map_batches"]
