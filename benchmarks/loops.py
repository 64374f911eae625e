"""Whole loops: loading, accumulation, uneven ranks and real models."""

import random
import tempfile
import time
from itertools import islice

import accelerate
import torch
import transformers
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    default_collate,
)

import gatherlib
from gatherlib.integrations.transformers import Trainer
from gatherlib.loading.sources import fingerprint, random_state
from gatherlib.loading.sources.indexed import IndexedSource
from gatherlib.passes.turns import deal

from harness import FLOOR, case


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def iterating(job, original, read=lambda loader: sum(1 for _ in loader)):
    def contender(loader):
        return lambda clock: clock.call(read, loader)

    config = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    accelerator = accelerate.Accelerator(cpu=job.is_cpu, dataloader_config=config)
    return {
        "gatherlib": contender(gatherlib.prepare(original)),
        "Accelerate": contender(accelerator.prepare(original)),
    }


def first_batch(loader):
    return len(next(iter(loader)))


@case("Iterating the prepared loader", "gloo2", "alone", rounds=15)
def iterate(job):
    return iterating(job, DataLoader(torch.arange(512_000.0).view(-1, 8), 32, shuffle=True))


@case("Iterating a stream of tensors", "gloo2")
def stream(job):
    rows = [{"ids": torch.arange(128) + i, "label": i % 2} for i in range(19_200)]
    return streaming(job, Stream(rows), 32)


@case("Iterating a stream of small dicts", "gloo2")
def dict_stream(job):
    def rows():
        return ({"id": i, "score": i / 3, "text": f"row {i}"} for i in range(40_000))

    stream = type("Generated", (IterableDataset,), {"__iter__": lambda _: rows()})()
    return streaming(job, stream, 40)


def streaming(job, stream, size):
    def read_and_compare():
        """Every sample is read and checksummed, and one rank's share is collated."""
        samples, rngs = iter(stream), random_state.global_rngs()
        for place, batch in enumerate(iter(lambda: list(islice(samples, size)), [])):
            fingerprint.of_samples(batch)
            if place % job.size == 0:
                default_collate(batch)
                # The stream's draws are told from the loop's by a look before and after a round.
                assert random_state.states_of(rngs) == random_state.states_of(rngs)

    contenders = iterating(job, DataLoader(stream, size))
    return contenders | {FLOOR: lambda clock: clock.call(read_and_compare)}


@case("The first batch of 600,000", "gloo2", rounds=15)
def long_pass(job):
    return iterating(job, DataLoader(range(600_000)), first_batch)


class Slow:
    def __len__(self):
        return 1000

    def __iter__(self):
        return (time.sleep(0.005) or [index] for index in range(1000))


@case("The first batch from a sampler that takes 5 ms for each", "gloo2")
def slow_sampler(job):
    original = DataLoader(range(1000), batch_sampler=Slow())
    loader = gatherlib.prepare(original)
    return {
        "gatherlib": lambda clock: clock.call(first_batch, loader),
        "The plain loader": lambda clock: clock.call(first_batch, original),
    }


@case("One rank's indices: 10 million shuffled samples, 512 ranks", "alone", rounds=3)
def indices(job):
    samples = range(10_000_000)
    sampler = BatchSampler(RandomSampler(samples), 32, drop_last=True)
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=list)
    world = gatherlib.init()

    def ours():
        reading = IndexedSource(loader, world, False).open(True, False)
        turns = list(deal(reading.batches, 7, 512))
        return [batch for _, batch in reading.load(iter(turns))][:610]

    def theirs():
        torch.empty((), dtype=torch.int64).random_()  # The seed that a DataLoader draws first
        return list(BatchSamplerShard(sampler, 512, 7))

    def contender(draw):
        return lambda clock: (torch.manual_seed(0), clock.call(draw))[1]

    return {
        "gatherlib": contender(ours),
        "BatchSamplerShard": contender(theirs),
        FLOOR: contender(lambda: torch.randperm(len(samples), dtype=torch.int32)),
    }


@case("Training with accumulation, 4 batches a step, tiny model", "gloo2")
def accumulation(job):
    original = DataLoader(torch.ones(12_800, 8), 16)
    accelerator = accelerate.Accelerator(cpu=job.is_cpu, gradient_accumulation_steps=4)
    model, theirs = accelerator.prepare(torch.nn.Linear(8, 1), original)
    ours = gatherlib.prepare(original)

    def with_gatherlib():
        for window in gatherlib.accumulate(ours, 4):
            for batch in window:
                with window.no_sync(model):
                    (model(batch).sum() * window.scale).backward()
        return window.step

    def with_accelerate():
        """As its guide to exact accumulation has it: count a window's samples over the ranks."""
        batches, steps = iter(theirs), 0
        while window := [batch for _, batch in zip(range(4), batches, strict=False)]:
            samples = accelerator.gather(torch.tensor(sum(map(len, window)))).sum().item()
            for batch in window:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).sum() * 4 * job.size / samples)
            steps += 1
        return steps

    return {
        "gatherlib": lambda clock: clock.call(with_gatherlib),
        "Accelerate": lambda clock: clock.call(with_accelerate),
    }


@case("Trainer.predict, tiny model", "gloo2")
def trainer(job):
    torch.manual_seed(0)
    shape = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 1, "vocab_size": 99}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**shape))
    rows = [{"input_ids": torch.randint(99, (8,)), "labels": i % 2} for i in range(3200)]
    folder = tempfile.gettempdir()

    def contender(cls):
        settings = transformers.TrainingArguments(folder, use_cpu=job.is_cpu, disable_tqdm=True)
        predict = cls(model, settings).predict
        return lambda clock: torch.from_numpy(clock.call(predict, rows).predictions)

    return {"gatherlib": contender(Trainer), "Trainer": contender(transformers.Trainer)}


def evaluating(job, original, model, **options):
    """A whole evaluation: a Collector, beside Accelerate's loop with a gather at each step."""
    accelerator = accelerate.Accelerator(cpu=job.is_cpu)
    ours, theirs = gatherlib.prepare(original, **options), accelerator.prepare(original)

    def with_gatherlib():
        results = gatherlib.Collector(ours)
        for batch in ours:
            results.add(model(batch))
        return results.gather().tolist()

    def with_accelerate():
        return torch.cat([accelerator.gather_for_metrics(model(b)) for b in theirs]).tolist()

    return {
        "gatherlib": lambda clock: clock.call(with_gatherlib),
        "Accelerate": lambda clock: clock.call(with_accelerate),
    }


def sleeping(job, **options):
    dice = random.Random(0)
    seconds = [0.02 * dice.lognormvariate(0, 0.8) for _ in range(40 * job.size)]

    def model(batch):
        time.sleep(seconds[batch.item()])
        return batch

    contenders = evaluating(job, DataLoader(range(len(seconds))), model, **options)
    return contenders | {FLOOR: lambda clock: clock.call(time.sleep, sum(seconds) / job.size)}


@case("Uneven batch times (simulated: sleeps, lognormal, sigma 0.8)", "gloo8", rounds=5)
def uneven(job):
    return sleeping(job)


@case("The same with balance=True (simulated)", "gloo8", rounds=5)
def balanced(job):
    return sleeping(job, balance=True)


SENTENCES = [
    f"The {a} {b} the {c}."
    for a in ("cat", "old pilot", "tired committee", "child")
    for b in ("likes", "never understood", "quickly forgot")
    for c in ("song", "long and boring report", "best idea", "terrible weather")
]


def pretrained(job, cls, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = cls.from_pretrained(name).to(job.device).requires_grad_(False)
    return model, lambda texts: tokenizer(texts, padding=True, return_tensors="pt").to(job.device)


@case("End to end: DistilBERT on 384 sentences", "gloo2", "nccl2", rounds=5)
def classifier(job):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, encode = pretrained(job, transformers.AutoModelForSequenceClassification, name)
    loader = DataLoader(SENTENCES * 8, 16)
    return evaluating(job, loader, lambda texts: model(**encode(texts)).logits.argmax(1))


@case("End to end: T5 generation, one rank 3 times slower, balance=True", "gloo2", rounds=3)
def generation(job):
    model, encode = pretrained(job, transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small")

    def translate(texts):
        started = time.perf_counter()
        inputs = encode([f"translate English to German: {text}" for text in texts])
        ids = model.generate(**inputs, max_new_tokens=16)
        time.sleep(2 * (time.perf_counter() - started) * job.rank)
        return torch.nn.functional.pad(ids, (0, 17 - ids.size(1)))

    return evaluating(job, DataLoader(SENTENCES, 2), translate, balance=True)
