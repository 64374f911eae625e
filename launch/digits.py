"""Evaluates a classifier on scikit-learn's 1,797 handwritten digits, in three ways.

The data is the test set of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository). The classifier is fitted to a tenth of it.
"""

import sys

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import gatherlib

BATCH_SIZE = 32


def fit(images, labels):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(150):
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.requires_grad_(False)


def in_one_process(model, dataset):
    batches = [(model(images), labels) for images, labels in DataLoader(dataset, BATCH_SIZE)]
    return [torch.cat(field) for field in zip(*batches, strict=True)]


def with_gatherlib(model, dataset, world):
    loader = gatherlib.prepare(DataLoader(dataset, BATCH_SIZE))
    results = gatherlib.Collector(loader)
    for images, labels in tqdm(loader, desc="gatherlib", disable=world.rank != 0):
        results.add((model(images), labels))
    return results.gather()


def with_distributed_sampler(model, dataset, world):
    sampler = DistributedSampler(dataset, world.size, world.rank, shuffle=False)
    logits, targets = [], []
    for images, labels in DataLoader(dataset, BATCH_SIZE, sampler=sampler):
        for rows, mine in ((logits, model(images)), (targets, labels)):
            everyones = [mine.clone() for _ in range(world.size)]
            if world.size > 1:
                dist.all_gather(everyones, mine)
            rows += everyones
    return torch.cat(logits), torch.cat(targets)


def metrics(logits, labels):
    predictions = logits.argmax(1)
    return {
        "samples": len(labels),
        "correct": (predictions == labels).sum().item(),
        "accuracy": f"{(predictions == labels).double().mean():.6f}",
        "macro F1": f"{f1_score(labels, predictions, average='macro'):.6f}",
        "loss": f"{cross_entropy(logits.double(), labels):.6f}",
    }


def main():
    world = gatherlib.init()
    pixels, digits = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(digits))
    model = fit(*dataset[::10])

    baseline = with_distributed_sampler(model, dataset, world)
    exact = with_gatherlib(model, dataset, world)
    alone = in_one_process(model, dataset)
    if world.rank == 0:
        columns = {"one process": alone, "gatherlib": exact, "DistributedSampler": baseline}
        table = [metrics(*result) for result in columns.values()]
        print(f"\n{world.size} ranks".ljust(11) + "".join(f"{name:>20}" for name in columns))
        for name in table[0]:
            print(f"{name:10}" + "".join(f"{column[name]:>20}" for column in table))
    if not all(map(torch.equal, exact, alone)):
        sys.exit("gatherlib's rows differ from those of one process.")


if __name__ == "__main__":
    main()
