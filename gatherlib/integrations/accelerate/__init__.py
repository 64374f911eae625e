"""A drop-in for Accelerate whose gathers are exact: change the import, and nothing else."""

from gatherlib.integrations.accelerate.accelerator import Accelerator, DataLoaderConfiguration
from gatherlib.integrations.accelerate.loader import skip_first_batches

__all__ = ["Accelerator", "DataLoaderConfiguration", "skip_first_batches"]
