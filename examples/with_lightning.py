"""A Lightning test loop that counts every sample once. Only the import of Trainer is new.

python examples/with_lightning.py    # or under torchrun --nproc_per_node 2
"""

import lightning
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from gatherlib.integrations.lightning import Trainer

torch.manual_seed(0)
dataset = TensorDataset(torch.randn(101, 8), torch.randint(3, (101,)))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(8, 3)

    def test_step(self, batch):
        inputs, labels = batch
        self.log("loss", cross_entropy(self.model(inputs), labels))


classifier = Classifier()
trainer = Trainer(accelerator="cpu", devices=2, logger=False, enable_progress_bar=False)
(result,) = trainer.test(classifier, DataLoader(dataset, batch_size=8), verbose=False)

if trainer.is_global_zero:
    inputs, labels = dataset.tensors
    assert abs(result["loss"] - cross_entropy(classifier.model(inputs), labels)) < 1e-6
    print(f"Loss {result['loss']:.6f} on {trainer.world_size} ranks, equal to one process.")
