"""`map_batches`, beside the `split_between_processes` recipe of Accelerate's guide."""

import random

import accelerate
import transformers
from accelerate.utils import gather_object

import gatherlib

from harness import case
from loops import SENTENCES, pretrained


def recipe(job, function, items, batch_size, sort_by=None):
    state = accelerate.PartialState(cpu=job.is_cpu)

    def run():
        order = list(range(len(items)))
        if sort_by:  # Dealt in turns, or one rank would get all the long ones
            order.sort(key=lambda index: sort_by(items[index]), reverse=True)
            order = [index for rank in range(job.size) for index in order[rank :: job.size]]
        with state.split_between_processes([items[index] for index in order]) as own:
            starts = range(0, len(own), batch_size)
            rows = gather_object([x for at in starts for x in function(own[at : at + batch_size])])
        return [row for _, row in sorted(zip(order, rows, strict=True))] if sort_by else rows

    return lambda clock: clock.call(run)


def mapped(function, items, **options):
    return lambda clock: clock.call(gatherlib.map_batches, function, items, **options)


@case("FLAN-T5 on 384 prompts of skewed lengths, through `map_batches`", "gloo2", rounds=3)
def skewed(job):
    name = "google/flan-t5-small"
    model, encode = pretrained(job, transformers.AutoModelForSeq2SeqLM, name)
    dice = random.Random(0)
    counts = [min(1 + int(dice.lognormvariate(1, 1)), 40) for _ in range(384)]
    prompts = [f"Summarize: {' '.join(dice.choices(SENTENCES, k=count))}" for count in counts]

    def generate(batch):
        ids = model.generate(**encode(batch), max_new_tokens=12)
        return [row[row != 0].tolist() for row in ids]

    return {
        "gatherlib": mapped(generate, prompts, batch_size=16, sort_by=len),
        "Accelerate": recipe(job, generate, prompts, 16),
        "Accelerate, sorted by hand": recipe(job, generate, prompts, 16, len),
    }


@case("10,000 batches a rank through `map_batches`, with no model", "gloo2", rounds=5)
def overhead(job):
    prompts = [f"prompt {index}" for index in range(40_000 * job.size)]
    return {
        "gatherlib": mapped(list, prompts, batch_size=4),
        "Accelerate": recipe(job, list, prompts, 4),
    }
