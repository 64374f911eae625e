"""A torchmetrics metric that counts every sample once.

torchrun --nproc_per_node 2 examples/with_torchmetrics.py
"""

import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

import gatherlib
from gatherlib.integrations.torchmetrics import exact

world = gatherlib.init()
torch.manual_seed(0)
all_labels = torch.randint(2, (101,))
all_scores = (all_labels + torch.randn(101)).sigmoid()

loader = gatherlib.prepare(DataLoader(TensorDataset(all_scores, all_labels), 8))
auroc = exact(BinaryAUROC(), loader)
for scores, labels in loader:
    auroc.update(scores, labels)

result = auroc.compute()  # Every rank calls it.
assert result == binary_auroc(all_scores, all_labels)
if world.rank == 0:
    print(f"AUROC {result:.6f} on {world.size} ranks, equal to one process.")
