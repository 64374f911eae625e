"""`gatherlib plan` beside counting the sequences of trl's own data set."""

import json
import random
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import trl
from transformers import AutoTokenizer

from gatherlib.planning import plan_dataset

from harness import FLOOR, case

TOKENIZER = "distilbert/distilgpt2"


def write_corpus(file, rows):
    """Paragraphs of Python's manual, drawn at random: about 1 kB a row."""
    paragraphs = [" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")]
    dice = random.Random(0)
    for _ in range(rows):
        text = "\n".join(dice.choices(paragraphs, k=dice.randint(1, 9)))
        file.write(json.dumps({"text": text}) + "\n")
    file.flush()


@case("Counting 10,000 texts packed with bfd", "alone", rounds=3)
def packed(job):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    file = tempfile.NamedTemporaryFile("w", suffix=".jsonl")  # noqa: SIM115
    write_corpus(file, 10_000)

    def with_trl(is_batched):
        def tokenize(row):
            texts = row["text"] if is_batched else [row["text"]]
            ids = tokenizer([text + tokenizer.eos_token for text in texts])["input_ids"]
            return {"input_ids": ids if is_batched else ids[0]}

        rows = datasets.Dataset.from_list(
            list(map(json.loads, Path(file.name).read_text().splitlines()))
        )
        rows = rows.map(tokenize, batched=is_batched, remove_columns="text")
        return sum(1 for _ in trl.pack_dataset(rows, 2048, "bfd"))

    texts = [json.loads(line)["text"] for line in Path(file.name).read_text().splitlines()]

    def tokenize_only():
        encode = tokenizer.backend_tokenizer.encode_batch_fast
        return sum(len(encode(texts[start : start + 500])) for start in range(0, len(texts), 500))

    def ours():
        return plan_dataset(file.name, tokenizer, seq_length=2048, packing="bfd").sequences

    return {
        "gatherlib": lambda clock: clock.call(ours),
        "trl, row by row as SFTTrainer": lambda clock: clock.call(with_trl, False),
        "trl, tokenized in batches": lambda clock: clock.call(with_trl, True),
        FLOOR: lambda clock: clock.call(tokenize_only),
    }
