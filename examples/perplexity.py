"""The perplexity of DistilGPT2 on Python's own manual, with every token weighted equally.

torchrun --nproc_per_node 2 examples/perplexity.py
"""

import math
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import gatherlib

world = gatherlib.init()
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(world.device)


@torch.no_grad()
def loss_and_tokens(texts):
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=96, return_tensors="pt")
    logits = model(**inputs.to(world.device)).logits[:, :-1]
    is_token = inputs.attention_mask[:, 1:].bool()
    targets = inputs.input_ids[:, 1:][is_token]
    return cross_entropy(logits[is_token], targets, reduction="sum"), len(targets)


paragraphs = [" ".join(paragraph.split()) for paragraph in topics["types"].split("\n\n")]
loader = DataLoader([text for text in paragraphs if len(text) > 40][:19], batch_size=4)

# The model has no collectives, so no rank needs a filler.
prepared = gatherlib.prepare(loader, even_steps=False)
loss = gatherlib.Mean(prepared)
for batch in prepared:
    loss.add(*loss_and_tokens(batch))
perplexity = math.exp(loss.compute())

if world.rank == 0:
    totals, counts = zip(*map(loss_and_tokens, loader), strict=True)
    assert perplexity == math.exp(math.fsum(totals) / sum(counts))
    print(f"Perplexity {perplexity:.4f} on {world.size} ranks, equal to one process.")
