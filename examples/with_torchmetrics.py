"""torchmetrics on gathered rows, in place of its own synchronisation.

torchrun --nproc_per_node 2 examples/with_torchmetrics.py
"""

import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

import gatherlib

world = gatherlib.init()
torch.manual_seed(0)
all_labels = torch.randint(2, (101,))
all_scores = (all_labels + torch.randn(101)).sigmoid()

# Every rank gets every row, so the metric must not add the ranks' states up again.
auroc = BinaryAUROC(sync_on_compute=False)
for scores, labels in gatherlib.prepare(DataLoader(TensorDataset(all_scores, all_labels), 8)):
    auroc.update(*gatherlib.gather_for_metrics((scores, labels)))

assert auroc.compute() == binary_auroc(all_scores, all_labels)
if world.rank == 0:
    print(f"AUROC {auroc.compute():.6f} on {world.size} ranks, equal to one process.")
