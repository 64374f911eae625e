"""`map_batches` gives each item's row in the input's order, on any ranks and after any resume."""

import fcntl
import json
import os
import random
import shutil
import signal
import struct
import sys
import termios
import time

import numpy as np
import pandas
import pyarrow.parquet
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, default_collate

import gatherlib
from gatherlib import Results, map_batches
from gatherlib.commands import main
from gatherlib.groups import alarm
from gatherlib.payload import packing

from ranks import ROOT, everyones, rank, refused, run_on_ranks, seed_all
from samples import Mapped, Stream, assert_same, flat

pytestmark = pytest.mark.slow

WORDS = [f"{i:02}" + "x" * (i * 7 % 11) for i in range(23)]


def upper(words):
    return [word.upper() for word in words]


def sampled(words):
    noise = torch.rand(len(words)) + np.random.rand() + random.random()
    return [{"word": w, "noise": x} for w, x in zip(words, noise.tolist(), strict=True)]


def augmented(word):
    return word + "y" * random.randrange(9) if word > "09" else word


class Recorded:
    def __init__(self, function, fails_at=None):
        self.function, self.fails_at, self.batches = function, fails_at, []

    def __call__(self, batch):
        if self.fails_at in batch:
            raise ZeroDivisionError("no good")
        self.batches.append(list(batch))
        return self.function(batch)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("balance", [True, False])
@pytest.mark.parametrize("sort_by", [None, lambda word: (int(word[1]), len(word)), len])
def test_rows_come_in_the_order_of_the_input(sort_by, balance):
    for count in (0, 1, 8, 23):
        function, words = Recorded(upper), WORDS[:count]
        options = {"batch_size": 4, "sort_by": sort_by, "balance": balance}
        assert map_batches(function, words, **options) == upper(words)
        calls = everyones(function.batches)
        order = sorted(words, key=sort_by, reverse=True) if sort_by else words
        if not balance:
            assert len(set(map(len, calls))) == 1, "a sharded model needs as many calls on each"
            assert flat(flat(zip(*calls, strict=True)))[:count] == order


@pytest.mark.ranks(2)
def test_kinds_of_input_and_output():
    def outputs(numbers):
        ids = torch.tensor(numbers)
        return {"twice": ids * 2, "each": list(ids[:, None].repeat(1, 2)), "np": ids.numpy()}

    got = map_batches(outputs, range(5), batch_size=2, sort_by=abs)
    assert_same(got, outputs(range(5)))
    shuffled = pandas.DataFrame({"word": WORDS}, index=range(23)[::-1])
    for data in (iter(WORDS), Stream(WORDS), Mapped(WORDS, str), shuffled["word"], tuple(WORDS)):
        assert map_batches(upper, data, batch_size=3) == upper(WORDS)
    assert map_batches(list, shuffled) == [{"word": word} for word in WORDS]
    got = map_batches(lambda x: x + 1, range(5), batch_size=2, collate_fn=default_collate, dst=1)
    assert got is None if rank() == 0 else got.tolist() == [1, 2, 3, 4, 5]
    assert map_batches(torch.sum, DataLoader(range(5), 2)).tolist() == [1, 5, 4]
    assert map_batches(upper, dict(enumerate(WORDS)).values()) == upper(WORDS)
    pairs = map_batches(lambda x: tuple(zip(*enumerate(x), strict=True)), WORDS[:3], batch_size=2)
    assert pairs == ((0, 1, 0), tuple(WORDS[:3]))
    boxes = [{"box": [i, i + 10]} for i in range(4)]
    assert_same(
        map_batches(dict, boxes, batch_size=2, collate_fn=default_collate), default_collate(boxes)
    )
    assert map_batches(lambda words: None, WORDS) is None


@pytest.mark.ranks(2)
def test_bad_input_is_refused_and_the_group_goes_on():
    for arguments, options, message in [
        ((WORDS, upper), {}, "function first"),
        ((upper, set(WORDS)), {}, "fixed order"),
        ((upper, WORDS), {"batch_size": 0}, "positive integer"),
        ((upper, WORDS), {"batch_size": 2 + rank()}, "batch_size=2.*batch_size=3"),
        ((upper, WORDS[:: 1 - 2 * rank()]), {}, "different data"),
        ((upper, WORDS), {"sort_by": lambda word: 1 / (word != WORDS[20])}, "sort_by.*item 20"),
        ((upper, WORDS), {"sort_by": lambda word: None}, "must return a number"),
        ((upper, WORDS), {"pad_side": "top"}, "pad_side"),
        ((abs, WORDS), {"dst": 2}, "`dst` must be"),
        ((upper, WORDS), {"resume": "a"}, "needs `folder=`"),
        ((upper, DataLoader(WORDS)), {"sort_by": len}, "makes its own batches"),
        ((lambda words: words[:2], WORDS), {"batch_size": 3}, r"items \[0, 1, 2\].*has 2 rows"),
        ((upper, iter(WORDS)), {}, "yields strings"),
        ((len, WORDS), {}, "one row for each item.*scalar"),
    ]:
        with refused(message):
            map_batches(*arguments, **options)
    assert map_batches(upper, WORDS) == upper(WORDS)


@pytest.mark.parametrize("kind", ["loader", "stream", "augmented", "items"])
def test_sampling_is_the_same_on_any_ranks_and_leaves_the_users_numbers(kind):
    def job():
        data, options = {
            "items": (WORDS, {"batch_size": 4, "sort_by": len}),
            "augmented": (Mapped(WORDS, augmented), {"batch_size": 2, "sort_by": len}),
            "loader": (DataLoader(WORDS, 4, shuffle=True), {}),
            "stream": (Stream(WORDS), {"batch_size": 4}),
        }[kind]
        want = sampled("a")
        seed_all(rank())
        rows = map_batches(sampled, data, **options)
        assert sampled("a") == want
        assert len({row["noise"] for row in rows}) == 23
        assert map_batches(sampled, data, **options) != rows
        return rows

    assert run_on_ranks(3, job)[2] == run_on_ranks(1, job)[0]


@pytest.mark.ranks(1)
def test_sampling_twice_with_one_seed_is_warned_of(caplog):
    assert map_batches(upper, WORDS) == map_batches(upper, WORDS) and not caplog.text
    assert map_batches(sampled, WORDS) == map_batches(sampled, WORDS)
    one, other = (map_batches(sampled, WORDS[i : i + 1])[0]["noise"] for i in range(2))
    assert one != other and caplog.text.count("samples the same answers") == 1


@pytest.mark.ranks(3)
@pytest.mark.parametrize("make", [lambda: range(10_000), lambda: DataLoader(range(10_000), 1)])
def test_a_failure_on_one_rank_stops_all(make):
    function = Recorded(lambda batch: (time.sleep(0.01), batch)[1], fails_at=7)
    with refused(r"items \[7\].*ZeroDivisionError") as caught:
        map_batches(function, make())
    assert isinstance(caught.value.__cause__, ZeroDivisionError) == (rank() == 1)
    assert len(function.batches) < 1000
    assert map_batches(upper, WORDS) == upper(WORDS)


@pytest.mark.ranks(2)
def test_a_slow_batch_elsewhere_does_not_cost_the_group(monkeypatch):
    monkeypatch.setattr(alarm, "_SHARDED_SECONDS", 0.01)
    with refused("ZeroDivisionError"):
        map_batches(Recorded(lambda batch: (time.sleep(0.7), batch)[1], fails_at=0), range(4))
    assert map_batches(upper, WORDS) == upper(WORDS)


@pytest.mark.ranks(1)
def test_a_side_for_each_field_of_a_tuple_is_stored(tmp_path):
    def ids(batch):
        return (torch.ones(1, batch[0]),) * 2

    got = resumed(
        tmp_path, [1, 2], ids, batch_size=1, sort_by=None, pad_value=0, pad_side={0: "left"}
    )
    assert [x[0].tolist() for x in got] == [[0, 1], [1, 0]]
    assert_same(Results(tmp_path).read(), got)


@pytest.mark.ranks(2)
def test_a_failure_with_sharded_data_or_a_sample_that_raises():
    own = gatherlib.prepare(DataLoader(range(rank(), 40, 2), 2), sharded=True)
    with refused("ZeroDivisionError"):
        map_batches(Recorded(lambda batch: batch, fails_at=7), own)
    broken = Stream(Mapped(range(rank(), 40, 2), lambda i: i + 0 // (i - 7)))
    broken.items = map(broken.items.__getitem__, range(20))
    with refused("ZeroDivisionError"):
        map_batches(abs, gatherlib.prepare(DataLoader(broken, 2), sharded=True))
    with refused("loaded a batch.*ZeroDivisionError"):
        map_batches(abs, DataLoader(Mapped(range(40), lambda i: 1 / (i - 7)), 2))
    assert map_batches(upper, WORDS) == upper(WORDS)


@pytest.mark.ranks(4)
def test_model_parallel_peers_sample_alike_and_fail_together():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    rows = map_batches(sampled, WORDS, batch_size=2, group=mesh)
    assert everyones(rows) == [rows] * 4
    with refused("ZeroDivisionError"):
        map_batches(Recorded(upper, WORDS[2] if rank() == 0 else None), WORDS, group=mesh)
    assert map_batches(upper, WORDS, group=mesh) == upper(WORDS)


@pytest.mark.ranks(3)
def test_fsdp_and_a_failure_that_leaves_the_others_in_its_collectives(monkeypatch):
    torch.manual_seed(0)
    model, inputs = torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Linear(6, 3)), torch.eye(3)
    want = model(inputs).detach()
    for part in (*model, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (3,)))
    predict = torch.no_grad()(lambda rows: model(inputs[[row % 3 for row in rows]]))
    torch.testing.assert_close(map_batches(predict, range(7), batch_size=2), want.repeat(3, 1)[:7])
    monkeypatch.setattr(alarm, "_SHARDED_SECONDS", 1)
    with refused(r"items \[7\].*group was closed"):
        map_batches(Recorded(predict, fails_at=7), range(30))


def resumed(folder, words, function=sampled, **options):
    options = {"batch_size": 4, "sort_by": len} | options
    return map_batches(function, words, folder=folder, resume="a", **options)


def test_a_killed_job_resumes_on_other_ranks_with_the_samples_of_an_unbroken_one(tmp_path):
    def killed(words):
        if WORDS[0] in words:  # It is among the shortest, and so the last.
            time.sleep(1.5)
            os.kill(os.getpid(), signal.SIGKILL)
        return sampled(words)

    def finish():
        seed_all(99)
        function = Recorded(sampled)
        return resumed(tmp_path, WORDS, function), len(flat(everyones(function.batches)))

    want = run_on_ranks(1, lambda: map_batches(sampled, WORDS, batch_size=4, sort_by=len))[0]
    with pytest.raises(pytest.fail.Exception, match=r"died|lost contact"):
        run_on_ranks(2, lambda: resumed(tmp_path, WORDS, killed))
    with refused("20 items of 23"):
        Results(tmp_path)
    assert run_on_ranks(3, finish)[0] == (want, 3), "one batch, and two fillers"
    assert Results(tmp_path).read() == want


@pytest.mark.ranks(1, 3)
def test_resuming_by_item(tmp_path):
    def computed(words, **options):
        function = Recorded(upper)
        assert resumed(tmp_path, words, function, **options) == upper(words)
        stored = Results(tmp_path)
        assert stored.read() == flat(stored) == upper(words) and len(stored) == len(words)
        return set(flat(flat(everyones(function.batches))))

    function = Recorded(upper, fails_at=WORDS[1])
    with refused("ZeroDivisionError"):
        resumed(tmp_path, WORDS, function)
    done = set(Results(tmp_path, partial=True).read())
    assert done == set(upper(flat(flat(everyones(function.batches))))) != set()
    assert computed(WORDS, batch_size=3) == {word for word in WORDS if word.upper() not in done}
    assert computed([*WORDS, "new"], batch_size=1, sort_by=None) == {"new"}
    assert computed(WORDS[:5]) == set()
    changed = ["changed", *WORDS[1:]]
    with refused("ZeroDivisionError"):
        resumed(tmp_path, changed, Recorded(upper, fails_at="changed"))
    assert Results(tmp_path, partial=True).read() == upper(WORDS[1:])
    everyones(None)
    assert computed(changed) == {"changed"} and computed(WORDS) == {WORDS[0]}
    with refused("key 'a'"):
        map_batches(upper, WORDS, folder=tmp_path, resume="b")


@pytest.mark.parametrize("pad_value", [None, 0])
def test_replaced_and_removed_items_leave_no_trace(pad_value, tmp_path):
    def job(words, **options):
        def ids(batch):
            return torch.tensor([list(word.encode()) for word in batch])

        return map_batches(ids, words, pad_value=pad_value, **options)

    stored = {"folder": tmp_path, "resume": "a"}
    run_on_ranks(2, lambda: job(["three", "seven", "eight"], **stored))
    want = job(["one", "two"])
    for got in run_on_ranks(3, lambda: job(["one", "two"], **stored)).values():
        assert_same(got, want)
    assert_same(Results(tmp_path).read(), want)
    assert_same(torch.cat(list(Results(tmp_path))), want)


def test_a_host_that_the_latest_call_did_not_have_adds_no_stale_row(tmp_path):
    def job(words):
        return map_batches(upper, words, folder=tmp_path / str(rank()), resume="a")

    for hosts, words in [(1, ["a", "b"]), (2, ["x", "y"]), (1, ["a", "b"])]:
        assert run_on_ranks(hosts, lambda words=words: job(words))[0] == upper(words)
        assert Results(*tmp_path.iterdir()).read() == upper(words)


@pytest.mark.ranks(1)
def test_items_that_differ_only_in_form_are_told_apart(tmp_path):
    zeros = torch.zeros(4, dtype=torch.int32)
    forms = ["1", 1, 1.0, [1], (1,), [["a"], ["b"]], [["a", "b"]], zeros, zeros.view(2, 2)]
    forms += [zeros.float(), {"a": "x", "b": "y"}, {"a": "y", "b": "x"}, {"c": "y", "b": "x"}]
    for item in forms:
        assert resumed(tmp_path, [item], lambda x: [repr(x)], sort_by=None) == [repr([item])]
        assert resumed(tmp_path, [item], None.__eq__, sort_by=None) == [repr([item])]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("piece_bytes", [200, 1 << 20])
def test_output_in_the_order_of_the_input_and_padded_on_the_left(piece_bytes, tmp_path):
    packing._PIECE_BYTES = piece_bytes

    def left_padded(words):
        width = max(map(len, words))
        ids = torch.tensor([[0] * (width - len(w)) + list(w.encode()) for w in words])
        return {"ids": ids, "text": [f"é\u2028{word}\n" for word in words]}

    want = left_padded(WORDS)
    assert_same(resumed(tmp_path, WORDS, left_padded, pad_value=0, pad_side="left"), want)
    stored, file = Results(tmp_path), tmp_path / f"{rank()}.out"
    assert (len(list(stored)) > 5) == (piece_bytes == 200)
    rows = [{"ids": x, "text": y} for x, y in zip(want["ids"].tolist(), want["text"], strict=True)]
    stored.to_jsonl(file)
    assert list(map(json.loads, file.read_text().splitlines())) == rows and "é" in file.read_text()
    stored.to_parquet(file)
    assert pyarrow.parquet.read_table(file).to_pylist() == rows


@pytest.mark.ranks(1)
@pytest.mark.parametrize("piece_bytes", [20, 1 << 20])
def test_a_list_of_dicts_is_exported_as_columns(piece_bytes, tmp_path):
    packing._PIECE_BYTES = piece_bytes
    rows = [{"a": 1}, {"a": 2, "b": [0.5]}, {"a": 3, "c": b"raw"}]
    resumed(tmp_path, rows, list, batch_size=1)
    stored, file = Results(tmp_path), tmp_path / "out"
    stored.to_parquet(file)
    want = {"a": [1, 2, 3], "b": [None, [0.5], None], "c": [None, None, b"raw"]}
    assert pyarrow.parquet.read_table(file).to_pydict() == want
    with refused("holds a bytes.*columns="):
        stored.to_jsonl(file)
    with refused("no field 'd'"):
        stored.to_jsonl(file, columns=["d"])
    stored.to_jsonl(file, columns=["b"])
    assert file.read_text() == '{}\n{"b": [0.5]}\n{}\n'


@pytest.mark.ranks(2)
def test_the_bar_stays_out_of_logs_unless_it_is_asked_for(tmp_path):
    with (tmp_path / f"{rank()}.log").open("w+") as sys.stderr:
        resumed(tmp_path / "a", WORDS[:8])
        assert sys.stderr.tell() == 0
        resumed(tmp_path / "a", WORDS, progress=True)
    shown = (tmp_path / f"{rank()}.log").read_text()
    assert all(x in shown for x in ("23/23", "items/s", "8 resumed")) if rank() == 0 else not shown
    terminal, device = os.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(device, "w") as sys.stderr:
        map_batches(upper, WORDS)
        print("end", file=sys.stderr)
    assert (b"%" in os.read(terminal, 4096)) == (rank() == 0)


@pytest.mark.ranks(1)
def test_status_while_a_job_runs(tmp_path, capsys):
    def status():
        main(["status", "--json", str(tmp_path)])
        (found,) = json.loads(capsys.readouterr().out)
        return found["key"], found["done"], found["total"], found["is_being_written"]

    with refused("holds no results"):
        Results(tmp_path)
    resumed(tmp_path, WORDS[:8])
    assert status() == ("a", 8, 8, False)
    seen = resumed(tmp_path, WORDS[:9], lambda _: [{"status": list(status())}])[8]
    assert seen == {"status": ["a", 8, 9, True]}
    main(["status", str(tmp_path)])
    assert "9 items of 9 (100%)" in capsys.readouterr().out


@pytest.mark.ranks(2)
def test_a_stored_folder_of_items_opens_and_resumes(tmp_path):
    """It has had WORDS[:9], then item 2 changed, and then a job that failed on a changed item 5."""
    folder, words = tmp_path / "run", [*WORDS[:2], {"ids": torch.arange(3)}, *WORDS[3:9]]
    if rank() == 0:
        shutil.copytree(ROOT / "tests/stored/items-2", folder)
    dist.barrier()
    want = list(map(str, words))
    assert Results(folder, partial=True).read() == want[:5] + want[6:]
    words[5] = want[5] = "changed"
    function = Recorded(list)
    assert resumed(folder, words, function, sort_by=None) == want
    assert function.batches == [["changed"]]
