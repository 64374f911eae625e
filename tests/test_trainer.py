"""transformers' Trainer, on real ranks."""

import copy
import itertools

import datasets
import numpy as np
import pytest
import torch
import transformers
from datasets.distributed import split_dataset_by_node
from torch.utils.data import IterableDataset

from gatherlib.integrations.transformers import (
    ExactEpochs,
    ExactEvaluation,
    Seq2SeqTrainer,
    Trainer,
)

from loaders import EveryOther, Packed, Passing
from ranks import rank, refused, run_on_ranks
from samples import Echo, Stream

pytestmark = [pytest.mark.slow, pytest.mark.ranks(1, 2)]


def rows(count):
    return [{"x": i, "labels": i} for i in range(count)]


def settings(folder, **options):
    options = {"per_device_eval_batch_size": 2, "per_device_train_batch_size": 1} | options
    return transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, save_strategy="no", logging_steps=1, **options
    )


def epochs(data, folder, callback, **options):
    trainer = transformers.Trainer(
        Echo(), settings(folder, **options), train_dataset=data, callbacks=[callback]
    )
    trainer.train()
    return [entry["epoch"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("kind", [Stream, Packed])
@pytest.mark.parametrize("length", [None, 10])
def test_the_epoch_of_a_stream(kind, length, ranks, tmp_path):
    data = kind(rows(10 * ranks))
    steps = 20 if kind is Stream else 10  # Trainer believes the length, and plans one pass.
    got = epochs(data, tmp_path, ExactEpochs(length), max_steps=steps)
    assert got == [step / 10 for step in range(1, steps + 1)]


def test_epochs_with_accumulation_and_a_run_shorter_than_the_stream(ranks, tmp_path):
    options = {"max_steps": 5, "gradient_accumulation_steps": 4}
    got = epochs(Stream(rows(10 * ranks)), tmp_path, ExactEpochs(), **options)
    assert got == [0.4, 0.8, 1.0, 1.4, 1.8]

    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(rows(3))

    assert epochs(Endless(), tmp_path, ExactEpochs(), **options) == [0] * 5
    with refused("read only once"):
        epochs(Passing(iter(rows(99))), tmp_path, ExactEpochs(), **options)


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize("options", [{}, {"eval_use_gather_object": True}])
def test_evaluate_and_predict_are_exact_every_time(kind, options, tmp_path):
    def metrics(result):
        return {"rows": len(result.predictions)}

    trainer = Trainer(Echo(), settings(tmp_path, **options), compute_metrics=metrics)
    assert trainer.args.world_size == torch.distributed.is_initialized() + 1
    for samples in (11, 9, 1):
        result = trainer.evaluate(kind(rows(samples)))
        assert (result["eval_loss"], result["eval_rows"]) == ((samples - 1) / 2, samples)
        output = trainer.predict(kind(rows(samples)))
        assert output.predictions[:, 0].tolist() == output.label_ids.tolist() == [*range(samples)]


def test_a_subset_sampler_with_metrics_per_batch(tmp_path):
    class Subset(ExactEvaluation, transformers.Trainer):
        def _get_eval_sampler(self, dataset):
            return range(0, 30, 3)

    seen = []

    def metrics(result, compute_result):
        seen.extend(result.label_ids.tolist())
        return {"seen": seen} if compute_result else {}

    arguments = settings(tmp_path, batch_eval_metrics=True, per_device_eval_batch_size=4)
    result = Subset(Echo(), arguments, compute_metrics=metrics).evaluate(rows(100))
    assert (result["eval_seen"], result["eval_loss"]) == (list(range(0, 30, 3)), 13.5)


def test_a_language_model_with_ragged_batches(tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=30, num_hidden_layers=1, **shape)
    model = transformers.LlamaForCausalLM(config).eval()
    texts = [torch.randint(30, (2 + i * i % 7,)) for i in range(5)]
    trainer = Trainer(
        model,
        settings(tmp_path, per_device_eval_batch_size=1),
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )
    output = trainer.predict([{"input_ids": ids, "labels": ids} for ids in texts])
    alone = [model(ids[None], labels=ids[None]) for ids in texts]
    assert output.metrics["test_loss"] == pytest.approx(np.mean([x.loss.item() for x in alone]))
    got = [row[row != -100].tolist() for row in output.predictions]
    assert got == [x.logits[0].argmax(-1).tolist() for x in alone]


def test_evaluation_during_training(tmp_path):
    arguments = settings(tmp_path, eval_strategy="steps", max_steps=2)
    trainer = Trainer(Echo(), arguments, train_dataset=rows(8), eval_dataset=rows(11))
    trainer.train()
    assert [x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x] == [5, 5]


def test_a_subclass_with_its_own_prediction_step_and_gathers(tmp_path):
    seen = []

    class Own(Trainer):
        def prediction_step(self, model, inputs, *arguments, **options):
            seen.extend(self.accelerator.gather_for_metrics(inputs["x"]).tolist())
            assert len(self.accelerator.gather(inputs["x"])) >= len(inputs["x"])
            return 100 * inputs["x"].float().mean(), inputs["x"], inputs["labels"]

    trainer = Own(Echo(), settings(tmp_path))
    output = trainer.predict(rows(11))
    assert output.predictions.tolist() == seen == list(range(11))
    assert output.metrics["test_loss"] == 500
    assert not {"gather", "pad_across_processes"} & vars(trainer.accelerator).keys()


def test_generation_gives_what_the_stock_trainer_gives_in_one_process(tmp_path):
    torch.manual_seed(0)
    shape = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(
        vocab_size=30, **shape, decoder_start_token_id=0, eos_token_id=None
    )
    arguments = transformers.Seq2SeqTrainingArguments(
        tmp_path, use_cpu=True, predict_with_generate=True, per_device_eval_batch_size=2
    )
    data = [dict.fromkeys(["input_ids", "labels"], torch.randint(1, 30, (3,))) for _ in range(5)]
    model = transformers.T5ForConditionalGeneration(config).eval()
    alone = transformers.Seq2SeqTrainer(copy.deepcopy(model), arguments)
    alone._gen_kwargs = {}
    batches = torch.utils.data.DataLoader(data, 2)
    want = [
        row.tolist() for b in batches for row in alone.prediction_step(alone.model, b, False)[1]
    ]
    got = Seq2SeqTrainer(model, arguments).predict(data).predictions
    assert [row[row != -100].tolist() for row in got] == want


@pytest.mark.ranks(1)
def test_a_masked_language_model_has_one_loss_on_any_ranks(tmp_path):
    def loss():
        torch.manual_seed(0)
        tokenizer = transformers.BertTokenizer(
            {
                word: i
                for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"])
            }
        )
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = transformers.BertConfig(vocab_size=12, num_hidden_layers=1, **shape)
        rows = [{"input_ids": torch.randint(5, 12, (40,))} for _ in range(7)]
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
        trainer = Trainer(transformers.BertForMaskedLM(config), settings(tmp_path), collator)
        return trainer.evaluate(rows)["eval_loss"]

    assert run_on_ranks(2, loss)[0] == loss()


@pytest.mark.parametrize("window", [1, 4])
@pytest.mark.parametrize("stop", [2, 4, 13])
def test_the_epoch_after_a_checkpoint(stop, window, ranks, tmp_path):
    def logs(checkpoint):
        arguments = settings(tmp_path, max_steps=16, gradient_accumulation_steps=window)
        arguments.save_strategy, arguments.save_steps = "steps", stop
        seen = []

        class Counting(Echo):
            def forward(self, x, labels):
                seen.append(x)
                return super().forward(x, labels)

        class Watching(transformers.TrainerCallback):
            def on_log(self, args, state, control, **others):
                got[state.global_step] = state.epoch, len(seen)

        got, data = {}, Stream(rows(10 * ranks))
        callbacks = [ExactEpochs(), Watching()]
        trainer = transformers.Trainer(
            Counting(), arguments, train_dataset=data, callbacks=callbacks
        )
        trainer._load_optimizer_and_scheduler = lambda _: None  # It asks for the device "cpu:0".
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        return got

    before = logs(None)[stop][1]
    resumed = logs(f"{tmp_path}/checkpoint-{stop}")
    assert len(resumed) == 16 - stop
    assert all(epoch == (before + batches) / 10 for epoch, batches in resumed.values())


@pytest.mark.ranks(2)
def test_a_stream_that_is_split_by_node_is_refused_until_it_is_said_to_be_sharded(tmp_path):
    stream = datasets.Dataset.from_list(rows(10)).to_iterable_dataset(num_shards=2)
    own, trainer = split_dataset_by_node(stream, rank(), 2), Trainer(Echo(), settings(tmp_path))
    with refused("not the same on every rank.*eval_data_is_sharded"):
        trainer.evaluate(own)
    trainer.eval_data_is_sharded = True
    assert trainer.evaluate(own)["eval_loss"] == 4.5


def test_a_loader_keeps_its_own_iter(tmp_path):
    class Own(Trainer):
        def get_test_dataloader(self, dataset):
            return self.accelerator.prepare(EveryOther(dataset, 2))

    assert Own(Echo(), settings(tmp_path)).predict(rows(9)).label_ids.tolist() == [0, 1, 4, 5, 8]


@pytest.mark.ranks(1)
def test_the_stock_trainer_gathers_its_loss_first(tmp_path):
    """The mixin leans on that. This fails if it changes."""
    trainer, gathered = transformers.Trainer(Echo(), settings(tmp_path)), []
    trainer.gather_function = lambda data: gathered.append(data.tolist()) or data
    trainer.predict([{"x": 3, "labels": 7}])
    assert gathered[0] == [3, 3] and len(gathered) == 3
