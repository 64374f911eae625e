"""Sums, means and collections, beside torchmetrics."""

import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, MetricCollection, SumMetric, classification

import gatherlib
from gatherlib.integrations.torchmetrics import exact

from gathers import BATCH, batches
from harness import case


@case("Mean over 1,000 steps", "gloo2")
def mean(job):
    loader, loss = gatherlib.prepare(batches(job, 1000)), torch.tensor(0.5, device=job.device)

    def contender(make, add, value):
        def run(clock):
            average = make()
            for _ in loader:
                clock.call(add, average, value, BATCH)
            return float(clock.call(average.compute))

        return run

    return {
        "gatherlib": contender(lambda: gatherlib.Mean(loader), gatherlib.Mean.add, loss * BATCH),
        "torchmetrics": contender(lambda: MeanMetric("disable"), MeanMetric.update, loss),
    }


@case("Twelve scalars a step, summed over 1,000 steps", "gloo2")
def scalars(job):
    loader = gatherlib.prepare(batches(job, 1000))
    values = {f"loss {n}": torch.tensor(n / 4, device=job.device) for n in range(12)}

    def ours(clock):
        sums = gatherlib.Sums(loader)
        for _ in loader:
            clock.call(sums.add, values)
        return {key: float(total) for key, total in clock.call(sums.compute).items()}

    def theirs(clock):
        sums = {key: SumMetric("disable") for key in values}
        for _ in loader:
            clock.call(lambda: [sums[key].update(value) for key, value in values.items()])
        return clock.call(lambda: {key: float(total.compute()) for key, total in sums.items()})

    return {"gatherlib": ours, "torchmetrics": theirs}


@case("`compute` of a collection of ten metrics", "gloo2", rounds=15)
def collection(job):
    names = "Accuracy Precision Recall F1Score Specificity CohenKappa MatthewsCorrCoef JaccardIndex"
    names += " HammingDistance ConfusionMatrix"
    dice = torch.Generator().manual_seed(0)
    scores, labels = torch.rand(2560, 10, generator=dice), torch.arange(2560) % 10
    loader = gatherlib.prepare(DataLoader(range(2560), BATCH))

    def contender(wrap):
        parts = [getattr(classification, f"Multiclass{name}")(10) for name in names.split()]
        metrics = wrap(MetricCollection(parts))

        def run(clock):
            metrics.reset()
            for ids in loader:
                metrics.update(scores[ids], labels[ids])
            gatherlib.gather(None)  # The ranks start `compute` together.
            return clock.call(metrics.compute)

        return run

    return {
        "gatherlib": contender(lambda metrics: exact(metrics, loader)),
        "torchmetrics": contender(lambda metrics: metrics),
    }
