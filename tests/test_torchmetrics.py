"""`exact` gives what the same metric gives in one process."""

import copy
import itertools

import pytest
import torch
import torchmetrics as tm
from torchmetrics import classification, regression, retrieval, text

from gatherlib.integrations.torchmetrics import exact

from ranks import counting_collectives, refused
from samples import numbers

pytestmark = pytest.mark.slow

dice = torch.Generator().manual_seed(0)
SCORES, LABELS = (
    torch.rand(37, 3, generator=dice).softmax(1),
    torch.randint(3, (37,), generator=dice),
)
WORDS = ["the", "cat", "sat", "on", "a", "mat", "today"]


def sentences(ids, step):
    return [" ".join(WORDS[(i + n * step) % 7] for n in range(4 + i % 3)) for i in ids.tolist()]


INPUTS = {
    "classes": lambda ids: (SCORES[ids], LABELS[ids]),
    "binary": lambda ids: (SCORES[ids, 0], LABELS[ids] % 2),
    "values": lambda ids: (SCORES[ids, 0], SCORES[ids, 1] + SCORES[ids, 0]),
    "queries": lambda ids: (SCORES[ids, 0], LABELS[ids] > 0, ids // 5),
    "texts": lambda ids: (sentences(ids, 1), sentences(ids, 2)),
    "references": lambda ids: (sentences(ids, 1), [[s] for s in sentences(ids + ids % 2, 1)]),
    "logits": lambda ids: (SCORES[ids, None], LABELS[ids, None]),
    "one": lambda ids: (SCORES[ids, 0],),
}
THREE = {"num_classes": 3}
METRICS = [
    *((cls, THREE, "classes") for cls in (
        classification.MulticlassAccuracy, classification.MulticlassF1Score,
        classification.MulticlassAUROC, classification.MulticlassConfusionMatrix,
        classification.MulticlassCalibrationError, classification.MulticlassCohenKappa,
    )),
    (classification.BinaryAveragePrecision, {}, "binary"),
    (classification.BinaryROC, {}, "binary"),
    *((cls, {}, "values") for cls in (
        regression.MeanSquaredError, regression.R2Score, regression.PearsonCorrCoef,
        regression.SpearmanCorrCoef, regression.ExplainedVariance, regression.KendallRankCorrCoef,
    )),
    *((cls, {}, "queries") for cls in (
        retrieval.RetrievalMAP, retrieval.RetrievalMRR, retrieval.RetrievalNormalizedDCG,
    )),
    (text.WordErrorRate, {}, "texts"),
    (text.CharErrorRate, {}, "texts"),
    (text.EditDistance, {"reduction": "none"}, "texts"),
    (text.BLEUScore, {"n_gram": 2}, "references"),
    (text.CHRFScore, {"return_sentence_level_score": True}, "references"),
    (text.Perplexity, {}, "logits"),
    *((cls, {}, "one") for cls in (tm.CatMetric, tm.MeanMetric, tm.MaxMetric)),
]  # fmt: skip


def alone(metric, inputs, samples):
    for part in metric.modules():
        vars(part).update(sync_on_compute=False, _to_sync=False)
    for ids in torch.arange(samples).split(4):
        metric.update(*inputs(ids))
    return metric.compute()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("cls, options, kind", METRICS, ids=lambda x: getattr(x, "__name__", ""))
def test_a_metric_gives_what_one_process_gives(cls, options, kind):
    inputs = INPUTS[kind]
    for samples, dealing in [(37, {}), (37, {"even_batches": True}), (6, {"even_steps": False})]:
        loader = numbers(samples, 4, **dealing)
        metric, want = exact(cls(**options), loader), alone(cls(**options), inputs, samples)
        for use in (metric.update, metric):
            for ids in loader:
                # Some metrics have no value for a batch of one.
                (use if len(ids.unique()) > 1 else metric.update)(*inputs(ids))
            torch.testing.assert_close(metric.compute(), want, rtol=1e-4, atol=1e-5)
            metric.reset()


def collection():
    metrics = [cls(**options) for cls, options, _ in METRICS[:6]]
    per_class = tm.ClasswiseWrapper(classification.MulticlassRecall(3, average=None))
    return tm.MetricCollection([*metrics, classification.MulticlassAveragePrecision(3), per_class])


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("samples", [3, 37])
@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_collection_syncs_in_one_gather_pass_after_pass(method, samples, ranks):
    loader, want = numbers(samples, 4), alone(collection(), INPUTS["classes"], samples)
    metrics = exact(collection(), loader)
    for _ in range(2):
        for ids in loader:
            getattr(metrics, method)(preds=SCORES[ids], target=LABELS[ids])
        torch.testing.assert_close(metrics.compute(), want)
        if ranks > 1:
            with counting_collectives() as count:
                torch.testing.assert_close(metrics.compute(), want)
                assert count() == 1
        metrics.reset()


@pytest.mark.ranks(2)
def test_forward_gives_the_batchs_value_and_states_go_on_over_passes():
    loader = numbers(5, 2)
    metric = exact(tm.CatMetric(), loader)
    for ids in itertools.chain(loader, loader):
        assert metric(ids).reshape(-1).tolist() == ids.tolist()
    assert metric.compute().tolist() == [*range(5)] * 2


@pytest.mark.ranks(2)
def test_what_cannot_be_exact_is_refused():
    loader = numbers(9, 2)
    metric = exact(tm.SumMetric(), loader)
    with refused("read ahead.*split_last"):
        for ids, _ in itertools.pairwise(loader):
            metric.update(ids)
    for misuse, message in [
        (copy.deepcopy, "Copy it before"),
        (lambda m: exact(m, loader), "already"),
    ]:
        with refused(message):
            misuse(metric)
    with refused("`BootStrapper`"):
        exact(tm.BootStrapper(tm.SumMetric()), loader)
    with refused("`MinMaxMetric`"):
        exact(tm.MinMaxMetric(tm.SumMetric()), loader)(1)
    running = exact(tm.wrappers.Running(tm.SumMetric(), 2), loader)
    for ids in loader:
        running.update(ids)
    with refused("`Running` metric"):
        running.compute()


@pytest.mark.ranks(2)
def test_metrics_that_agree_on_one_ranks_first_batch_are_not_taken_for_one():
    scores, labels = torch.tensor([0.5, 0.5, 0.9, 0.9, 0.5, 0.5, 0.5, 0.5]), torch.ones(8).long()
    parts = {"low": classification.BinaryAccuracy(0.3), "high": classification.BinaryAccuracy(0.7)}
    loader = numbers(8, 2)
    metrics = exact(
        tm.MetricCollection(parts | {"recall": classification.BinaryRecall(0.3)}), loader
    )
    for ids in loader:
        metrics.update(scores[ids], labels[ids])
    assert metrics.compute() == {"low": 1, "high": 0.25, "recall": 1}
    assert len(metrics.compute_groups) == 2
