"""Runs the test scripts that Accelerate ships, with the class swapped, except those of `join`."""

from functools import partial

from accelerate.test_utils.scripts import test_distributed_data_loop as data_loop
from accelerate.test_utils.scripts.external_deps import test_metrics as metrics

from gatherlib.attribution.loops import LOOPS
from gatherlib.integrations.accelerate import Accelerator, DataLoaderConfiguration

for module in (data_loop, metrics):
    module.Accelerator, module.DataLoaderConfiguration = Accelerator, DataLoaderConfiguration
# Without a seed, each rank would draw other data, which gatherlib refuses.
metrics.RegressionDataset = partial(metrics.RegressionDataset, seed=0)
# These hang on CPUs in Accelerate itself, so they are not run.
for name in dir(data_loop):
    if name.startswith("test_") and "join" in name:
        setattr(data_loop, name, lambda *arguments, name=name: print(f"not run: {name}"))


def as_a_program_of_its_own(test):
    def run(*arguments):
        LOOPS._recent.clear()  # Or an earlier test's filler would make its totals suspect.
        return test(*arguments)

    return run


for module in (data_loop, metrics):
    for name in dir(module):
        if name.startswith("test_"):
            setattr(module, name, as_a_program_of_its_own(getattr(module, name)))
# Both scripts end by destroying the group, which the next one needs.
Accelerator.end_training = lambda self: None

assert Accelerator().num_processes == 2
data_loop.main()
metrics.main()
# Its main() keeps these for GPUs.
metrics.test_gather_for_metrics_with_iterable_dataset()
metrics.test_gather_for_metrics_with_non_tensor_objects_iterable_dataset()
Accelerator().gather_for_metrics([])  # A script is sure to exit cleanly after a gather.
print("The other tests pass")
