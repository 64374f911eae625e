"""A drop-in for Accelerate whose gathers are exact: change the import, and nothing else.

`accelerator` has the class, `loader` its loaders, and `metrics` its gathers. `config` translates
Accelerate's options into a `source`, with `recutting`. `unwrapping` undoes Accelerate's own split.
"""

from gatherlib.integrations.accelerate.accelerator import Accelerator, DataLoaderConfiguration
from gatherlib.integrations.accelerate.loader import skip_first_batches

__all__ = ["Accelerator", "DataLoaderConfiguration", "skip_first_batches"]
