"""Injects faults at random ranks and steps. For the long run: python tests/campaign.py 1000

Every rank that can still run must get a GatherError in time, and no result may be wrong.
"""

import os
import random
import signal
import sys
import threading
import time

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
from torch.utils.data import DataLoader

from gatherlib import Collector, GatherError, Mean, gather, gather_for_metrics, prepare

from ranks import rank, run_on_ranks

TIMEOUT = 1.0


class Explosive:
    def __reduce__(self):
        return int, ("not a number",)


def cyclic():
    data = {}
    data["self"] = data
    return data


# A change to one rank's call, and a part of the message that every rank must get
CALLS = {
    "key": ({"other": 1}, {}, "different keys"),
    "structure": ({"text": {"a": 1}}, {}, "different kinds"),
    "dtype": ({"ids": torch.ones(1)}, {}, "different types"),
    "dimensions": ({"ids": torch.ones(1, 1).long()}, {}, "numbers of dimensions"),
    "dst": ({}, {"dst": 0}, "different options"),
    "pad_value": ({}, {"pad_value": 0}, "different options"),
    "unpackable": ({"text": [threading.Lock()]}, {}, "data['text'] cannot be gathered"),
    "unloadable": ({"text": [Explosive()]}, {}, "data['text'] cannot be gathered"),
    "cyclic": ({"text": cyclic()}, {}, "contains itself"),
    "huge": ({"ids": torch.ones(1).long().expand(2**50)}, {}, "the limit is"),
}
MESSAGES = {name: message for name, (_, _, message) in CALLS.items()} | {
    "skipped call": "not making the same call",
    "left the loop": "not making the same call",
    "other operation": "not making the same call",
    "longer data": "different batches",
    "other order": "different batches",
    "missed add": "batches. Call `add`",
    "double add": "twice",
    "never calls": "rank {culprit}",
    "stopped": "rank {culprit}",
    "killed": "rank {culprit}",
    "none": "no error",
}
BREAKS_THE_GROUP = ("never calls", "stopped", "killed")


def evaluate(fault, is_culprit, at_step, samples, width, ranks):
    """An evaluation in which every result is checked."""
    mine = fault if is_culprit else None
    order = range(samples - 1, -1, -1) if mine == "other order" else range(samples)
    loader = prepare(DataLoader(range(samples + (mine == "longer data")), 2, sampler=order))
    results, mean = Collector(loader), Mean(loader)
    for step, batch in enumerate(loader):
        now = mine if step == at_step else None
        if now in ("stopped", "killed"):
            os.kill(os.getpid(), signal.SIGSTOP if now == "stopped" else signal.SIGKILL)
        if now == "never calls":
            time.sleep(600)
        if now == "left the loop":
            break
        for _ in range({"missed add": 0, "double add": 2}.get(now, 1)):
            results.add(batch)
            mean.add(batch.sum(), len(batch))
        if now == "skipped call":
            continue
        if now == "other operation":
            gather(batch, timeout=TIMEOUT)
        changes, options, _ = CALLS.get(now, ({}, {}, None))
        data = {"ids": batch, "wide": batch[:, None].expand(-1, width), "text": batch.tolist()}
        limit = TIMEOUT if fault in BREAKS_THE_GROUP and step == at_step else 30
        got = gather_for_metrics(data | changes, step=loader.step, timeout=limit, **options)
        want = list(range(samples))[2 * ranks * step :][: 2 * ranks]
        assert got["ids"].tolist() == got["wide"][:, -1].tolist() == got["text"] == want
    assert results.gather(timeout=30).tolist() == list(range(samples))
    assert mean.compute(timeout=30) == (samples - 1) / 2


def run_one(seed):
    """Returns what each rank's message must hold, and the messages."""
    dice = random.Random(seed)
    ranks, fault = dice.randint(2, 4), list(MESSAGES)[seed % len(MESSAGES)]
    culprit, full_rounds = dice.randrange(ranks), dice.randint(2, 5)
    samples = 2 * ranks * full_rounds + dice.randrange(2 * ranks)
    at_step, width = dice.randrange(full_rounds - 1), dice.choice([1, 500, 30_000])

    def body():
        started, message = time.monotonic(), "no error"
        try:
            evaluate(fault, rank() == culprit, at_step, samples, width, ranks)
        except GatherError as error:
            message = str(error)
        assert time.monotonic() - started < TIMEOUT + 5, "The error came too late."
        if fault not in BREAKS_THE_GROUP:
            assert gather(rank()) == list(range(ranks))
        return message

    silent = [culprit] if fault in BREAKS_THE_GROUP else []
    messages = run_on_ranks(ranks, body, limit=40, silent=silent)
    return MESSAGES[fault].format(culprit=culprit), list(messages.values())


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        want, messages = run_one(seed)
        assert all(want in message for message in messages), (seed, messages)
    print("No wrong result, no hang and no abort.")
