"""Positions that were saved in format 1, after two steps, must resume in every later release."""

import json

import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader

from gatherlib import accumulate, prepare
from gatherlib.integrations.accelerate import Accelerator, DataLoaderConfiguration

from ranks import ROOT, rank
from samples import Stream, flat

LOADERS = {
    "shuffled": lambda: DataLoader(range(11), 2, shuffle=True),
    "stream": lambda: DataLoader(Stream([[i, 2 * i] for i in range(11)]), 2, collate_fn=list),
}


def windows(name):
    return accumulate(prepare(LOADERS[name]()), 1)


def accelerated(name):
    config = DataLoaderConfiguration(use_stateful_dataloader=True)
    return Accelerator(cpu=True, dataloader_config=config).prepare(LOADERS[name]())


def rows(steps):
    return flat(flat(step) if hasattr(step, "scale") else step for step in steps)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("make", [windows, accelerated])
@pytest.mark.parametrize("name", LOADERS)
def test_a_state_of_format_1_resumes(make, name):
    stored = json.loads((ROOT / "tests/stored/states-1.json").read_text())[make.__name__][name]
    steps = make(name)
    steps.load_state_dict(stored["state"])
    assert rows(steps) == stored["rest"] and len(stored["rest"]) == 7


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["default", "even", "split", "seedable", "by file"])
def test_a_training_pass_that_two_ranks_saved_in_format_1_resumes(name):
    stored = json.loads((ROOT / "tests/stored/states-1-two-ranks.json").read_text())[name]
    config = DataLoaderConfiguration(use_stateful_dataloader=True, **stored["options"])
    accelerator, data = (
        Accelerator(cpu=True, dataloader_config=config),
        Dataset.from_dict({"id": range(15)}),
    )
    original = (
        DataLoader(data.to_iterable_dataset(3), 2)
        if name == "by file"
        else DataLoader(data, 2, True)
    )
    _, loader = accelerator.prepare(torch.nn.Linear(1, 1), original)
    loader.load_state_dict(stored["states"][rank() % len(stored["states"])])
    assert flat(accelerator.gather_for_metrics(batch["id"]) for batch in loader) == stored["rest"]
