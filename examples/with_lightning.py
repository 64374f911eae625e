"""A Lightning test loop that counts every sample once.

torchrun --nproc_per_node 2 examples/with_lightning.py
"""

import lightning
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import gatherlib

torch.manual_seed(0)
dataset = TensorDataset(torch.randn(101, 8), torch.randint(3, (101,)))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(8, 3)

    def test_dataloader(self):
        # Lightning adds no DistributedSampler to a prepared loader.
        self.loader = gatherlib.prepare(DataLoader(dataset, batch_size=8))
        return self.loader

    def on_test_epoch_start(self):
        self.loss = gatherlib.Mean(self.loader)

    def test_step(self, batch):
        inputs, labels = batch
        self.loss.add(cross_entropy(self.model(inputs), labels, reduction="sum"), len(labels))

    def on_test_epoch_end(self):
        self.log("loss", self.loss.compute())  # Every rank has it, so no sync_dist.


world = gatherlib.init()
classifier = Classifier()
trainer = lightning.Trainer(
    accelerator="cpu", devices=world.size, strategy="ddp", logger=False, enable_progress_bar=False
)
(result,) = trainer.test(classifier, verbose=False)

if world.rank == 0:
    inputs, labels = dataset.tensors
    assert abs(result["loss"] - cross_entropy(classifier.model(inputs), labels)) < 1e-6
    print(f"Loss {result['loss']:.6f} on {world.size} ranks, equal to one process.")
