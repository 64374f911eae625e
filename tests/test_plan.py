"""`gatherlib plan` against trl, and on files as people save them."""

import csv
import gzip
import json
import sys

import datasets
import pytest
import trl
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from gatherlib.commands import main
from gatherlib.planning import plan_dataset

from ranks import refused, run
from samples import corpus

pytestmark = pytest.mark.slow

GPT2 = "distilbert/distilgpt2"
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"

# What ConstantLengthDataset of trl 0.11.4 yields for corpus(2500):
# tokenizer, seq_length, num_of_sequences, chars_per_token, sequences
RECORDED = [
    ("distilbert/distilgpt2", 64, 1024, 3.6, 6352),
    ("distilbert/distilgpt2", 64, 8, 3.6, 6087),
    ("distilbert/distilgpt2", 256, 3, 2.0, 1280),
    ("distilbert/distilgpt2", 100, 7, 2.5, 3780),
    ("google-t5/t5-small", 64, 1024, 3.6, 5538),
    ("google-t5/t5-small", 64, 8, 3.6, 5261),
    ("google-t5/t5-small", 256, 3, 2.0, 1088),
    ("google-t5/t5-small", 100, 7, 2.5, 3266),
]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GPT2, chat_template=TEMPLATE, pad_token="<|endoftext|>")


def chats(rows):
    return [
        [{"role": "user", "content": text[:30]}, {"role": "assistant", "content": text}]
        for text in corpus(rows)
    ]


@pytest.mark.parametrize("packing", ["none", "wrapped", "bfd", "bfd_split"])
@pytest.mark.parametrize("column", ["text", "messages", "completion"])
def test_the_counts_are_those_of_trls_trainer(packing, column, tokenizer, tmp_path):
    rows = [*corpus(2300), "", "done<|endoftext|>"] if column == "text" else chats(1100)
    rows = corpus(300) if column == "completion" else rows
    others = {"completion": "prompt", "messages": "text"}.get(column, "note")
    dataset = datasets.Dataset.from_dict({column: rows, others: ["Say:\n"] * len(rows)})
    packs = {"packing": True, "packing_strategy": packing} if packing != "none" else {}
    config = trl.SFTConfig(tmp_path, max_length=200, use_cpu=True, bf16=False, **packs)
    model = GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1))
    theirs = trl.SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    sequences = theirs.train_dataset["input_ids"]
    dataset.to_json(tmp_path / "data.jsonl")
    plan = plan_dataset(tmp_path / "data.jsonl", tokenizer, seq_length=200, packing=packing)
    assert (plan.sequences, plan.tokens_kept) == (len(sequences), sum(map(len, sequences)))
    assert (plan.rows, plan.tokens_dropped > 0) == (len(rows), packing in ("none", "bfd"))


@pytest.mark.parametrize("name, length, buffer, characters, want", RECORDED)
def test_the_counts_are_those_of_the_old_release(name, length, buffer, characters, want):
    options = {"num_of_sequences": buffer, "chars_per_token": characters}
    plan = plan_dataset(corpus(2500), name, seq_length=length, packing="constant-length", **options)
    assert (plan.sequences, plan.tokens_kept) == (want, want * length)


TEXTS = [*corpus(20), "NA", "007"]


def as_csv(separator=",", above="", header="text", between="", encoding="utf-8"):
    def write(path):
        with path.open("w", newline="", encoding=encoding) as file:
            file.write(above)
            writer = csv.writer(file, delimiter=separator)
            writer.writerow(["id", header])
            for row in enumerate(TEXTS):
                writer.writerow(row)
                file.write(between)

    return write


def as_lines(lines, end="\n", encoding="utf-8"):
    return lambda path: path.write_bytes("".join(x + end for x in lines).encode(encoding))


JSON_LINES = [json.dumps({"text": text}) for text in TEXTS]
DATASET = datasets.Dataset.from_dict({"text": TEXTS})
FILES = {
    "a.jsonl": as_lines(JSON_LINES, "\r\n\r\n", "utf-8-sig"),
    "a.json": as_lines([json.dumps([{"Text": text} for text in TEXTS], indent=1)]),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress("\n".join(JSON_LINES).encode())),
    "a [1].TXT": as_lines(TEXTS, "\r\n\r\n", "utf-8-sig"),
    "a.parquet": DATASET.to_parquet,
    "saved": DATASET.save_to_disk,
    "splits": datasets.DatasetDict(train=DATASET).save_to_disk,
    "folder": lambda path: DATASET.to_parquet(path / "train.parquet"),
    "a.csv": as_csv(),
    "a.tsv": as_csv("\t"),
    "excel.csv": as_csv(";", "sep=;\r\n", " TEXT ", ";\r\n", "utf-8-sig"),
    "titled.csv": as_csv(",", "Our corpus, 2026\n\n", between="\n"),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name, tokenizer, tmp_path):
    FILES[name](tmp_path / name)
    got, want = (plan_dataset(data, tokenizer, seq_length=999) for data in (tmp_path / name, TEXTS))
    assert (got.sequences, got.tokens_kept) == (want.sequences, want.tokens_kept)


@pytest.mark.parametrize(
    "name, write, message",
    [
        ("a.csv", as_csv(header="body"), "no column 'messages' or 'text'.*'id', 'body'"),
        ("a.csv", as_lines(["text", "one, two"]), "Put quotes"),
        ("a.csv", as_lines(["text", "one", "two, three"]), "line 3"),
        ("a.csv", as_lines(["id,text", "1,a", "2,"]), "None for row 2"),
        ("a.csv", as_csv(encoding="utf-16"), "UTF-8"),
        ("a.txt", as_lines([]), "no rows"),
        ("a.jsonl", as_lines(['{"text": "a"}', '{"text": null}']), "None for row 2"),
        ("a.jsonl", as_lines(['{"text": "a"}', "{"]), "cannot be read"),
        ("a.jsonl", lambda path: None, "no file"),
        ("a.xlsx", as_lines(["x"]), "unknown kind"),
        ("b", datasets.DatasetDict(test=DATASET).save_to_disk, "no split 'train'.*test"),
    ],
)
def test_bad_files_are_refused_with_the_cause(name, write, message, tokenizer, tmp_path):
    write(tmp_path / name)
    with refused(message):
        plan_dataset(tmp_path / name, tokenizer, seq_length=8)


def test_the_command(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"q": "a", "a": "b c"}\n' * 4)  # trl 943
    (tmp_path / "f.py").write_text("def text(row):\n    return row['q'] + ' ' + row['a']\n")
    words = ["plan", "--dataset", str(tmp_path / "a.jsonl"), "--tokenizer", GPT2, "--epochs", "3"]
    words += ["--seq-length", "8", "--packing", "constant-length"]
    main([*words, "--formatter", f"{tmp_path}/f.py:text", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert [result[key] for key in ("sequences", "steps_per_epoch", "total_steps")] == [2, 2, 6]
    main([*words, "--column", "a"])
    table = " ".join(capsys.readouterr().out.split())
    assert "sequences 1 tokens kept 8 tokens dropped 4" in table and "claim: sequences 4" in table
    with pytest.raises(SystemExit, match=r"columns are: 'q', 'a'"):
        main(words)


def test_help_and_plain_numbers_need_no_torch():
    words = "plan --samples 1000 --batch-size 32 --devices 8 --accumulation-steps 3 --json"
    assert json.loads(run("gatherlib", *words.split()))["steps_per_epoch"] == 2
    for arguments in (words.split(), ["plan", "--help"], ["--help"]):
        imports = run(sys.executable, "-X", "importtime", "-m", "gatherlib", *arguments)
        assert "torch" not in imports and "numpy" not in imports
