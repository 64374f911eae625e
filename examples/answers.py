"""Answers questions with FLAN-T5, sampling on, and writes them as JSON Lines in their order.

Kill it at any time, and start it again on any number of ranks. The file comes out the same.

torchrun --nproc_per_node 2 examples/answers.py runs/answers
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import gatherlib

NAME = "google/flan-t5-small"
THINGS = ["a fox", "the sea", "bread", "a night train", "an old lighthouse", "rain", "chess", "tea"]
TASKS = ["Describe {}.", "Write one line of a poem about {}.", "Why do so many people like {}?"]
prompts = [task.format(thing) for task in TASKS for thing in THINGS] * 3  # Three samples of each

world = gatherlib.init()
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME).to(world.device)


def answer(batch):
    inputs = tokenizer(batch, padding=True, return_tensors="pt").to(world.device)
    ids = model.generate(**inputs, do_sample=True, max_new_tokens=24)
    return {"prompt": batch, "answer": tokenizer.batch_decode(ids, skip_special_tokens=True)}


folder = Path(sys.argv[1])
torch.manual_seed(0)
gatherlib.map_batches(answer, prompts, batch_size=4, sort_by=len, folder=folder, resume=NAME)
if world.rank == 0:
    gatherlib.Results(folder).to_jsonl(folder / "answers.jsonl")
    print(f"Wrote {len(prompts)} answers to {folder / 'answers.jsonl'}.")
