"""How many steps a run takes, known before it starts. Nothing here imports torch.

`steps` is the arithmetic. `dataset` applies it to the `texts` of some `files`, after `packing`.
"""

from gatherlib.planning.dataset import DatasetPlan, plan_dataset
from gatherlib.planning.steps import StepPlan, plan_samples

__all__ = ["DatasetPlan", "StepPlan", "plan_dataset", "plan_samples"]
