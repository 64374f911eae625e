"""Translates with T5, and gathers ragged token ids beside strings.

torchrun --nproc_per_node 2 examples/generation.py
"""

from torch.utils.data import DataLoader
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import gatherlib

SENTENCES = [
    "Good morning.",
    "The train to the coast leaves at seven.",
    "She counted every ballot twice, and got the same number both times.",
    "Where is the library?",
    "We ran out of bread, so we baked some.",
    "It is raining.",
    "The last box was only half full.",
    "Thank you.",
    "Nobody was left behind at the station.",
]

world = gatherlib.init()
tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").to(world.device)


def translate(sentences):
    prompts = [f"translate English to German: {sentence}" for sentence in sentences]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(world.device)
    ids = model.generate(**inputs, max_new_tokens=40)
    return {"ids": ids, "text": tokenizer.batch_decode(ids, skip_special_tokens=True)}


def rows_of(output):
    ids = [row[row != tokenizer.pad_token_id].tolist() for row in output["ids"]]
    return list(zip(ids, output["text"], strict=True))


loader = DataLoader(SENTENCES, batch_size=2)
rows = []
for batch in gatherlib.prepare(loader):
    output = gatherlib.gather_for_metrics(translate(batch), pad_value=tokenizer.pad_token_id)
    rows += rows_of(output)

if world.rank == 0:
    for ids, text in rows:
        print(f"{len(ids):3} tokens  {text}")
    assert rows == [row for batch in loader for row in rows_of(translate(batch))]
    print(f"{len(rows)} translations on {world.size} ranks, equal to one process.")
