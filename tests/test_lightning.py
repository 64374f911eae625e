"""An unchanged LightningModule gives on several devices what it gives on one."""

import os
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import ClassVar

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter
from monai.metrics import DiceMetric
from torch.utils.data import DataLoader

import gatherlib
from gatherlib.integrations.lightning import Trainer

from ranks import free_port, rank, refused, run, run_on_ranks
from samples import Stream, plain

pytestmark = pytest.mark.slow
QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


class Module(lightning.LightningModule):
    logs_on_one_rank = True

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.mean, self.ids = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.history = []

    def training_step(self, batch):
        self.log("trained", batch.float().sum(), on_epoch=True, reduce_fx="sum", sync_dist=True)
        return self.weight * batch.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", batch.float().mean())
        self.log("count", float(len(batch)), reduce_fx="sum", sync_dist=True)
        self.log("latest", float(batch_idx), reduce_fx=torch.max, on_step=True, on_epoch=True)
        if 5 in batch and self.logs_on_one_rank:
            self.log("five", batch.float().mean(), batch_size=1)
        self.log("mean", self.mean, add_dataloader_idx=False) if not dataloader_idx else None
        self.mean(batch), self.ids.update(batch)

    def on_validation_epoch_end(self):
        logged = {k: round(v.item(), 4) for k, v in self.trainer.callback_metrics.items()}
        logged = {k: v for k, v in logged.items() if not k.startswith("trained")}
        self.history.append((self.ids.compute().tolist(), logged))
        self.ids.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return {"twice": batch * 2, "at": batch_idx}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class Data(lightning.LightningDataModule):
    def __init__(self, loaders):
        super().__init__()
        self.val_dataloader = self.test_dataloader = self.predict_dataloader = loaders

    def train_dataloader(self):
        return DataLoader(range(6), batch_size=3)


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.batches, self.epochs = [], []

    def write_on_batch_end(self, trainer, module, prediction, indices, batch, place, loader):
        # For a second loader that is a stream, Lightning itself repeats the first one's indices.
        self.batches.append((batch.tolist(), place, [] if loader else indices))

    def write_on_epoch_end(self, trainer, module, predictions, indices):
        self.epochs.append(plain([predictions, indices]))


def on_devices(ranks, job):
    def body():
        if ranks > 1:
            os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")  # As under torchrun
        return job(lambda cls, **options: cls(accelerator="cpu", devices=ranks, **QUIET, **options))

    return run_on_ranks(ranks, body)


LOADERS = {
    "37 samples": lambda: DataLoader(range(37), batch_size=4),
    "batch size 1": lambda: DataLoader(range(7)),
    "one batch": lambda: DataLoader(range(4, 7), batch_size=4),
    "a stream": lambda: DataLoader(Stream(range(37)), batch_size=4),
    "several": lambda: [
        DataLoader(range(9), batch_size=2),
        DataLoader(Stream(range(3, 10)), batch_size=3),
    ],
}


@pytest.mark.parametrize(
    "name, limit", [*((name, None) for name in LOADERS), ("37 samples", 0.5), ("several", 2)]
)
def test_validation_test_and_predict(name, limit):
    def job(make, cls):
        module, data, writer = Module(), Data(LOADERS[name]), Writer()
        limits = {f"limit_{stage}_batches": limit for stage in ("val", "test", "predict")}
        trainer = make(cls, max_epochs=2, callbacks=[writer], enable_model_summary=False, **limits)
        trainer.fit(module, data)
        results = trainer.test(module, data, verbose=False)
        results = [{key: round(value, 4) for key, value in x.items()} for x in results]
        predictions = plain(trainer.predict(module, data))
        return module.history, results, predictions, writer.epochs, writer.batches

    want = on_devices(1, lambda make: job(make, lightning.Trainer))[0]
    got = on_devices(3, lambda make: job(make, Trainer))
    assert len(want[0]) == 4, "the sanity check, two epochs and the test"
    for part, wanted in zip(got[0][:4], want[:4], strict=True):
        assert part == wanted
    assert got[1][:3] == got[2][:3] == want[:3] and got[1][3] == []
    assert sorted(batch for own in got.values() for batch in own[4]) == sorted(want[4])


class Counting(lightning.Callback):
    def __init__(self):
        self.rows = torchmetrics.SumMetric()

    def on_test_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.rows.update(len(batch))

    def on_test_epoch_end(self, trainer, module):
        module.log("callback", self.rows.compute())


class Keeping(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.tracker = torchmetrics.MetricTracker(torchmetrics.SumMetric(), maximize=True)
        self.rare, self.ids = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.plain = {"rows": torchmetrics.SumMetric()}
        self.count, self.total, self.outputs = 0, torch.zeros(()), []
        self.meter, self.seen = SimpleNamespace(count=0), Counter()

    def on_test_epoch_start(self):
        self.tracker.increment()
        self.late = torchmetrics.SumMetric()

    def test_step(self, batch):
        if not hasattr(self, "lazy"):
            self.lazy = torchmetrics.SumMetric()
        for metric in (self.tracker, self.late, self.lazy, self.plain["rows"]):
            metric.update(len(batch))
        self.count, self.meter.count = self.count + len(batch), self.meter.count + len(batch)
        self.total += batch.sum()
        self.outputs.append(batch), self.seen.update(batch.tolist()), self.ids.update(batch)
        self.log("weighed", batch.float().mean(), batch_size=int((batch < 16).sum()))
        if 20 in batch:
            self.rare.update(batch)
            self.log("rare", self.rare)

    def on_test_epoch_end(self):
        for name in ("tracker", "late", "lazy"):
            self.log(name, getattr(self, name).compute())
        self.log("plain", self.plain["rows"].compute())
        own = self.count, self.total, self.meter.count, self.seen.total(), len(self.outputs)
        for number, value in enumerate(own):
            self.log(f"own {number}", float(value), sync_dist=True, reduce_fx="sum")


def test_what_a_module_keeps_by_itself_leaves_out_the_filler():
    def job(make, cls):
        module, loader = Keeping(), DataLoader(range(40), batch_size=16)
        results = make(cls, callbacks=[Counting()]).test(module, loader, verbose=False)
        return results[0] | {"ids": sorted(module.ids.compute().tolist())}

    want = on_devices(1, lambda make: job(make, lightning.Trainer))[0]
    assert len(want) == 13
    for got in on_devices(2, lambda make: job(make, Trainer)).values():
        assert got == want


class Buffered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(()))
        self.batches = []

    def forward(self, batch):
        self.rows += len(batch)
        self.batches.append(batch)


class Metered(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.dice, self.nested = DiceMetric(), torch.nn.ModuleDict({"meter": Buffered()})

    def test_step(self, batch):
        masks = torch.stack([batch % 2, batch % 3 > 0, batch > 9], 1).float().view(-1, 1, 3, 1)
        self.dice(masks, torch.ones_like(masks)), self.nested.meter(batch)

    def on_test_epoch_end(self):
        self.log("dice", self.dice.aggregate())
        self.log("rows", self.nested.meter.rows, sync_dist=True, reduce_fx="sum")
        self.log("mean", torch.cat(joined(self.nested.meter.batches)).float().mean())


def joined(items):
    return gatherlib.gather(gatherlib.Rows(items))


def test_other_libraries_metrics_and_modules_that_count_leave_out_the_filler():
    def job(make, cls):
        return make(cls).test(Metered(), DataLoader(range(40), batch_size=16), verbose=False)[0]

    want = on_devices(1, lambda make: job(make, lightning.Trainer))[0]
    assert want["rows"] == 40 and want["mean"] == 19.5
    for got in on_devices(2, lambda make: job(make, Trainer)).values():
        assert got == pytest.approx(want)


class Ending(lightning.LightningModule):
    def __init__(self, end, keeps):
        super().__init__()
        self.end, self.keeps, self.outputs, self.rows = end, keeps, [], torchmetrics.SumMetric()

    def test_step(self, batch):
        self.rows.update(len(batch))
        self.outputs += [batch.float()] * self.keeps

    def on_test_epoch_end(self):
        self.end(self)


def ended_by(end, make, keeps=True):
    loader = DataLoader(range(40), batch_size=16)
    return make(Trainer).test(Ending(end, keeps), loader, verbose=False)


def test_an_epochs_value_that_one_device_would_not_log_is_refused():
    def job(make):
        for sync in (False, True):
            with refused("different values for mean.*gatherlib.gather"):
                ended_by(
                    lambda m, s=sync: m.log("mean", torch.cat(m.outputs).mean(), sync_dist=s), make
                )
        with refused("as many rows on each rank"):
            ended_by(lambda m: m.all_gather(torch.cat(m.outputs)), make)
        summed = {"sync_dist": True, "reduce_fx": "sum"}
        with refused("rows is summed over the ranks"):
            ended_by(lambda m: m.log("rows", m.rows.compute().item(), **summed), make, keeps=False)
        return ended_by(lambda m: m.log("mean", torch.cat(joined(m.outputs)).mean()), make)

    assert on_devices(2, job) == {0: [{"mean": 19.5}], 1: [{"mean": 19.5}]}


def test_a_tensor_that_counts_in_place_is_seen_and_a_rank_may_have_kept_nothing():
    class Counted(Ending):
        def test_step(self, batch):
            self.total += batch.sum()

    class Listed(Ending):
        def test_step(self, batch):
            self.outputs.append({"loss": batch.float().mean()})

    def mean_loss(module):
        module.log("loss", torch.stack([x["loss"] for x in joined(module.outputs)]).mean())

    def job(make):
        module, loader = Counted(lambda m: m.log("total", m.total), False), DataLoader(range(4), 2)
        module.total = torch.zeros(())
        with refused("different values for total"):
            make(Trainer).test(module, loader, verbose=False)
        return make(Trainer).test(Listed(mean_loss, False), loader, verbose=False)

    assert list(on_devices(3, job).values()) == [[{"loss": 1.5}]] * 3


def test_a_value_that_is_meant_to_be_one_ranks_is_accepted():
    def log_time(module):
        module.log("time", module.global_rank + 1.0)

    def declare_and_log_time(module):
        module.trainer.logs_per_rank = {"time"}
        log_time(module)

    def job(make):
        assert ended_by(declare_and_log_time, make) == [{"time": rank() + 1}]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ended_by(log_time, make, keeps=False)
        return any("different values for time" in str(x.message) for x in caught)

    assert on_devices(2, job) == {0: True, 1: False}


def test_every_name_and_every_value_of_an_epochs_end_is_compared():
    ends = [
        lambda m: m.log(f"of {len(m.outputs)} batches", 1.0),
        lambda m: [m.log("loss", x) for x in (m.outputs[0].mean(), 0.0)],
        lambda m: m.log("loss", m.outputs[0].mean(), rank_zero_only=True),
    ]

    def job(make):
        for end in ends:
            with refused("logged different values"):
                ended_by(end, make)

    on_devices(2, job)


@dataclass(slots=True)
class Slotted:
    rows: int = 0
    pattern: re.Pattern = field(default_factory=lambda: re.compile("a"))


@pytest.mark.parametrize("samples", [40, 10], ids=["after a batch", "as the first step"])
def test_a_filler_is_undone_wherever_a_step_keeps_things(samples):
    class Everywhere(lightning.LightningModule):
        of_class: ClassVar = []

        def __init__(self):
            super().__init__()
            self.slotted, self.large, self.table = Slotted(), torch.zeros(1 << 19), {}
            self.layer = torch.nn.Linear(1, 1)
            self.layer.rows = []

        def test_step(self, batch):
            if not hasattr(self, "lazy"):
                self.lazy, self.table["rows"] = 0, 0
                self.register_buffer("cache", torch.ones(3), persistent=False)
                self.layer.register_forward_hook(lambda layer, _, rows: layer.rows.extend(rows))
            self.layer(batch.float()[:, None])
            self.lazy += len(batch)
            self.table["rows"] += len(batch)
            self.slotted.rows += len(batch)
            self.large[0] += len(batch)
            for rows in (self.of_class, self.trainer.datamodule.rows):
                rows.extend(batch)

        def on_test_epoch_end(self):
            lists = self.of_class, self.layer.rows, self.trainer.datamodule.rows
            made = getattr(self, "lazy", 0), self.table.get("rows", 0)
            for n, count in enumerate([*made, self.slotted.rows, self.large[0], *map(len, lists)]):
                self.log(str(n), float(count), sync_dist=True, reduce_fx="sum")

    def job(make):
        module, data = Everywhere(), Data(lambda: DataLoader(range(samples), batch_size=16))
        data.rows, trainer = [], make(Trainer)
        first = trainer.test(module, data, verbose=False)[0]
        data.test_dataloader = lambda: DataLoader(range(32), batch_size=16)
        second = trainer.test(module, data, verbose=False)[0]
        return list(first.values()), list(second.values())

    assert list(on_devices(2, job).values()) == [([samples] * 7, [samples + 32] * 7)] * 2


def test_a_trial_leaves_no_rank_without_a_batch_and_a_real_run_names_that_cause():
    class Gathering(Module):
        def validation_step(self, batch):
            self.history.append(self.all_gather(batch).float().mean())

        def on_validation_epoch_end(self):
            self.log("mean", torch.stack(self.history).mean())
            self.history.clear()

    def job(make):
        means = []
        for options in ({"max_epochs": 1}, {"fast_dev_run": True}):
            trainer = make(Trainer, enable_model_summary=False, **options)
            trainer.fit(Gathering(), Data(lambda: DataLoader(range(12), batch_size=2)))
            means.append(trainer.callback_metrics["mean"].item())
        return means

    def too_few(make):
        module = Ending(lambda m: torch.cat(m.outputs), keeps=True)
        with refused("rank 1, which has had no batch"):
            make(Trainer).test(module, DataLoader(range(3), batch_size=4), verbose=False)

    assert list(on_devices(3, job).values()) == [[5.5, 2.5]] * 3
    on_devices(2, too_few)


def test_training_stays_lightnings():
    def job(make, cls):
        module, trainer = Module(), make(cls, max_epochs=2, enable_model_summary=False)
        module.logs_on_one_rank = False
        torch.manual_seed(0)
        trainer.fit(
            module,
            DataLoader(range(7), batch_size=2, shuffle=True),
            DataLoader(range(8), batch_size=2),
        )
        return module.weight.item(), trainer.callback_metrics["trained_epoch"].item()

    results = [
        on_devices(2, lambda make, c=cls: job(make, c)) for cls in (lightning.Trainer, Trainer)
    ]
    assert results[0] == results[1]


def test_a_prepared_stream_in_the_stock_trainer_is_refused_rather_than_cut():
    class Checking(Module):
        def test_dataloader(self):
            self.loader = gatherlib.prepare(DataLoader(Stream(range(37)), batch_size=8))
            return self.loader

        def test_step(self, batch):
            self.history += [] if self.loader.step.filler else batch.tolist()

    def job(make):
        with refused("read one batch ahead.*Lightning `Trainer`"):
            make(lightning.Trainer).test(Checking(), verbose=False)

    on_devices(2, job)


def test_under_lightnings_own_launcher():
    output = run(sys.executable, "examples/with_lightning.py", MASTER_PORT=free_port())
    assert "on 2 ranks, equal to one process" in output
