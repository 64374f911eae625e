"""A drop-in for Accelerate whose evaluation is exact, and whose training is Accelerate's own.

`accelerator` has the class. Its `loader` is `two_way`: Accelerate runs each pass that `training`
takes for training, and gatherlib deals the others, through `unwrapping`, `source` and
`dispatching`. `gathers` says what a gather does in each, with Accelerate's `habits`. `saved_state`
saves a pass that gatherlib deals.
"""

from gatherlib.integrations.accelerate.accelerator import Accelerator, DataLoaderConfiguration
from gatherlib.integrations.accelerate.loader import skip_first_batches

__all__ = ["Accelerator", "DataLoaderConfiguration", "skip_first_batches"]
