"""Results in a folder: writing, reading, resuming and refusing."""

import collections
import errno
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress

import datasets
import numpy as np
import pandas
import pytest
import torch
from torch.utils.data import DataLoader

from gatherlib import Collector, GatherError, Mean, Results, Rows, gather_for_metrics, prepare
from gatherlib.passes.labels import Label
from gatherlib.payload import packing
from gatherlib.storage import batch_files, writer

from ranks import ROOT, everyones, rank, refused, run, run_on_ranks, seed_all, torchrun
from samples import Mapped, Stream, assert_same, collected, flat, numbers

FORMAT_2_DATA = torch.arange(11)
Pair = collections.namedtuple("Pair", "left right")


def payload(ids):
    rows = ids.tolist()
    return {
        "id": ids,
        "tokens": (torch.arange(max(rows) + 1) <= ids[:, None]).bfloat16(),
        "pair": Pair(ids.numpy().astype("i2"), [f"é{i}" for i in rows]),
        "records": [{"$": (i, b"x"), 1: torch.ones(i), "n": np.float32(i)} for i in rows],
        "boxes": Rows(torch.full((i % 3, 4), i) for i in rows),
        7: None,
    }


def expected(ids):
    whole = payload(torch.tensor(ids))
    return whole | {"boxes": list(whole["boxes"])}


def evaluate(folder, original, stop=None, key="model-a", data=payload, **options):
    """Returns the Collector, and the samples that this rank has loaded."""
    loader, seen = prepare(original, **options), []
    results = Collector(loader, folder=folder, resume=key, pad_value=0)
    for batch in itertools.islice(loader, stop):
        results.add(data(batch))
        seen += [] if loader.step.filler else batch[: loader.step.rows].tolist()
    return results, seen


def contents(folder):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}


def interrupted(folder, original, stop=2, **options):
    results, seen = evaluate(folder, original, stop, **options)
    results.gather(partial=True)
    return seen


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_pass_is_read_back_in_the_job_and_later(is_shared, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_PIECE_BYTES", 2000)
    want = expected(list(range(23)))

    def job():
        results, _ = evaluate(tmp_path / str(0 if is_shared else rank()), DataLoader(range(23), 2))
        assert_same(results.gather(), want)
        chunks = list(results.pieces(dst=1))
        assert len(chunks) > 2
        assert rank() != 1 or torch.cat([c["tokens"] for c in chunks]).equal(want["tokens"])
        assert threading.active_count() == 1

    run_on_ranks(3, job)
    stored = Results(*tmp_path.iterdir())
    assert_same(stored.read(), want)
    assert flat(piece["pair"].right for piece in stored) == want["pair"].right
    assert torch.cat([piece["tokens"] for piece in stored]).equal(want["tokens"])
    if not is_shared:
        with refused("4 batches of 12.*other hosts"):
            Results(tmp_path / "0")
        assert Results(tmp_path / "0", partial=True).read()["id"][:4].tolist() == [0, 1, 6, 7]


@pytest.mark.ranks(2)
def test_pieces_of_a_collector_in_memory(monkeypatch):
    monkeypatch.setattr(packing, "_PIECE_BYTES", 40)
    loader = numbers(9, 2)
    results = Collector(loader)
    for batch in loader:
        results.add(batch)
    assert [piece.tolist() for piece in results.pieces()] == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]


@pytest.mark.slow
def test_a_script_that_ends_without_a_gather_leaves_a_whole_folder(tmp_path):
    script = (
        "import sys, gatherlib; loader = gatherlib.prepare([[1, 2], [3]]);"
        "results = gatherlib.Collector(loader, folder=sys.argv[1]);"
        "[results.add(b) for b in loader]"
    )
    run(sys.executable, "-c", script, tmp_path)
    assert Results(tmp_path).read() == [1, 2, 3]


def test_parquet_opens_in_pandas_and_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_PIECE_BYTES", 1)

    def data(ids):
        notes = [{"best": "yes" if i > 3 else None, "box": torch.ones(i)} for i in ids.tolist()]
        return {"id": ids, "out": (ids.view(-1, 1, 1).bfloat16(), notes), "sum": ids.sum()}

    evaluate(tmp_path / "run", DataLoader(range(5), 2), data=data)[0].finish()
    stored, file = Results(tmp_path / "run"), tmp_path / "table.parquet"
    with refused("same rows.*columns="):
        stored.to_parquet(file)
    assert not file.exists()
    stored.to_parquet(file, ["id", "out.0", "out.1"])
    assert pandas.read_parquet(file)["id"].tolist() == list(range(5))
    rows = datasets.Dataset.from_parquet(str(file), cache_dir=tmp_path / "cache")
    assert rows[4] == {"id": 4, "out.0": [[4.0]], "out.1": {"best": "yes", "box": [1.0] * 4}}


@pytest.mark.parametrize(
    "value", [[object()], {1, 2}, [Pair(1, 2)], torch.ones(1).to_sparse(), {(1, 2): 3}]
)
def test_what_the_format_cannot_hold_is_refused_at_add(value, tmp_path):
    with refused(r"data\['odd'\].*a folder cannot hold"):
        evaluate(tmp_path, DataLoader(range(3)), data=lambda ids: {"odd": value})


LOADERS = {
    "plain": lambda: DataLoader(range(23), 2),
    "shuffled": lambda: DataLoader(range(23), 2, shuffle=True, num_workers=1),
    "stream": lambda: DataLoader(Stream(range(23)), 2),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("options", [{}, {"even_batches": True}, {"balance": True}])
def test_resuming_on_other_ranks_and_seeds(name, options, tmp_path):
    seed_all(0)
    order = flat(LOADERS[name]())
    run_on_ranks(2, lambda: interrupted(tmp_path, LOADERS[name](), **options))
    done = Results(tmp_path, partial=True).read()["id"].tolist()

    def resume(left):
        seed_all(50 + rank())
        results, seen = evaluate(tmp_path, LOADERS[name](), **options)
        assert sorted(flat(everyones(seen))) == left
        assert_same(results.gather(), expected(order))

    assert len(done) == 8
    run_on_ranks(3, lambda: resume(sorted(set(order) - set(done))))
    run_on_ranks(1, lambda: resume([]))


@pytest.mark.ranks(2)
def test_finished_samples_are_not_loaded_and_steps_stay_even(tmp_path):
    interrupted(tmp_path, DataLoader(range(13), 2))
    holes = [None] * 8 + list(range(8, 13))  # None cannot be collated.
    loader = prepare(DataLoader(holes, 2), check_data=False)
    results, mean = Collector(loader, folder=tmp_path, resume="model-a", pad_value=0), Mean(loader)
    assert len(loader) == 2
    for batch in loader:
        torch.distributed.barrier()
        results.add(payload(batch))
        with refused("skips 4 batches"):
            mean.add(1, 1)
        with refused("skips 4 batches.*step=loader.step"):
            gather_for_metrics(batch)
        assert gather_for_metrics(batch, step=loader.step).min() >= 8
    with refused("skips 4 batches"):
        gather_for_metrics(torch.ones(4))
    assert results.gather()["id"].tolist() == collected(numbers(13, 2)).tolist()


@pytest.mark.ranks(2)
def test_sharded_data_and_folders_that_are_not_shared_resume_too(tmp_path):
    folder, own = tmp_path / str(rank()), DataLoader([range(3), range(3, 12)][rank()], 2)
    interrupted(folder, own, sharded=True)
    results, seen = evaluate(folder, own, sharded=True)
    assert seen == [[], list(range(7, 12))][rank()]
    assert results.gather()["id"].tolist() == [0, 1, 3, 4, 2, *range(5, 12)]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"key": None}, "resume='model-a'"),
        ({"key": "model-b"}, "key 'model-a'.*'model-b'"),
        ({"original": DataLoader(range(24), 2)}, "23 samples.*24 samples"),
        ({"original": DataLoader(range(23), 3)}, "batch 0 has other samples"),
        ({"original": DataLoader(range(23), 2, sampler=range(4))}, "fewer batches"),
        ({"data": lambda ids: {"other": ids}}, "different keys"),
        ({"data": lambda ids: payload(ids) | {"id": ids.float()}}, "different types"),
    ],
)
def test_a_folder_of_another_evaluation_is_refused_untouched(changes, message, tmp_path):
    run_on_ranks(2, lambda: interrupted(tmp_path, LOADERS["plain"]()))
    (tmp_path / f"{batch_files.UNFINISHED}1").touch()
    before = contents(tmp_path)

    def job():
        with refused(message):
            evaluate(tmp_path, **{"original": LOADERS["plain"]()} | changes)

    run_on_ranks(3, job)
    assert contents(tmp_path) == before


def test_a_folder_that_another_job_writes_to_is_refused(tmp_path):
    loader = numbers(5, 2)
    first = Collector(loader, folder=tmp_path, resume="model-a")

    def second_job(in_new_process):
        if in_new_process:
            forget_the_parents_folders()
        with refused("Another job is writing"):
            evaluate(tmp_path, DataLoader(range(5), 2))

    second_job(False)
    run_on_ranks(2, lambda: second_job(True))
    for batch in loader:
        first.add(batch)
    first.finish()
    assert run_on_ranks(2, lambda: evaluate(tmp_path, DataLoader(range(5), 2))[1]) == {0: [], 1: []}


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:300] + b"?" + b[301:], bytes])
def test_a_damaged_piece_is_reported_and_recomputed(damage, tmp_path, caplog):
    run_on_ranks(2, lambda: evaluate(tmp_path, LOADERS["plain"]())[0].finish())
    file = batch_files.files_in(tmp_path)[1]
    file.write_bytes(b"" if damage is bytes else damage(file.read_bytes()))
    with refused("is damaged"):
        Results(tmp_path)
    results, seen = evaluate(tmp_path, LOADERS["plain"]())
    assert f"{file} is damaged" in caplog.text and seen[:4] == [2, 3, 6, 7]
    assert_same(results.gather(), expected(list(range(23))))
    assert_same(Results(tmp_path).read(), expected(list(range(23))))


@pytest.mark.ranks(2)
def test_a_full_disk_is_an_error_that_keeps_what_was_written(tmp_path):
    interrupted(tmp_path, LOADERS["plain"]())
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank() == 1:  # Writes now fail part-way, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, unlimited[1]))
    results, _ = evaluate(tmp_path, LOADERS["plain"]())
    with refused(f"rank 1: Results cannot be written.*{errno.EFBIG}.*is kept"):
        results.gather()
    resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    assert len(Results(tmp_path, partial=True).read()["id"]) == 16
    everyones("have looked")
    assert_same(results.gather(), expected(list(range(23))))


def test_a_flush_just_after_a_failed_write_does_not_lose_that_write(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_DELAY_SECONDS", 0)
    has_failed = threading.Event()

    def fail_once():
        if not has_failed.is_set():
            has_failed.set()
            raise OSError("The disk is full.")

    class SlowInTheBackground(threading.Condition):
        def __enter__(self):
            time.sleep(0.1 * (threading.current_thread() is not threading.main_thread()))
            return super().__enter__()

    writing = writer.Writer(tmp_path, "run", fail_once)
    writing._changed = SlowInTheBackground()
    writing.put(packing.pack({(): torch.ones(2)}, 7, keep="disk"), Label(0))
    assert has_failed.wait(30)
    with suppress(GatherError):  # It hears of the failure, unless that was over before it began.
        writing.flush()
    writing.flush()
    assert [entry.place for entry in writing.entries] == [7]


@pytest.mark.slow
def test_finished_work_reaches_the_disk_while_the_loop_is_busy(tmp_path):
    loader = numbers(3, 1)
    results = Collector(loader, folder=tmp_path)
    results.add(next(batches := iter(loader)))
    deadline = time.monotonic() + 30
    while not batch_files.files_in(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert Results(tmp_path, partial=True).read().tolist() == [0] and writer._DELAY_SECONDS <= 1
    assert len(list(batches)) == 2


@pytest.mark.slow
def test_kills_at_a_hundred_random_moments(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_DELAY_SECONDS", 0.003)
    original, dice, kills = DataLoader(range(150), 2, shuffle=True), random.Random(0), 0

    def job(folder, delay, balance):
        def slowly(ids):
            time.sleep(0.002)
            return payload(ids)

        seed_all(0)
        everyones("ready")
        if delay is not None:
            threading.Timer(delay + rank() / 500, os.kill, (os.getpid(), signal.SIGKILL)).start()
        try:
            got = evaluate(folder, original, data=slowly, balance=balance)[0].gather()
        finally:
            time.sleep(
                0 if delay is None else 60
            )  # Until the kill, whatever the others' deaths did
        seed_all(0)
        assert_same(got, expected(flat(original)))
        assert_same(Results(folder).read(), got)

    for folder in (tmp_path / str(number) for number in range(20)):
        for _ in range(5):
            settings = folder, dice.uniform(0, 0.08), dice.random() < 0.5
            with pytest.raises(pytest.fail.Exception, match="died"):
                run_on_ranks(dice.randint(1, 3), lambda s=settings: job(*s))
            kills += bool(batch_files.files_in(folder))
        run_on_ranks(2, lambda f=folder: job(f, None, False))
        assert not list(folder.glob(f"{batch_files.UNFINISHED}*"))
    assert kills > 10, "the kills should fall among the writes"


@pytest.mark.slow
def test_torchrun_restarts(tmp_path):
    command = [*torchrun(2), "--max-restarts", 2, "tests/scripts/resumable.py", tmp_path]
    assert run(*command, timeout=200).count("resumed twice") == 2


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_stored_folder_opens_and_resumes(name, tmp_path):
    """Each holds the first 4 batches of a shuffled pass. Never regenerate them."""
    folder = shutil.copytree(ROOT / "tests/stored" / name, tmp_path / "copy")
    stored = Results(folder, partial=True).read()
    ids = json.loads((ROOT / f"tests/stored/{name}.json").read_text())
    assert_same(stored, expected(ids[:8]))
    dataset = range(11) if name == "format-1" else FORMAT_2_DATA
    results, seen = evaluate(folder, DataLoader(dataset, 2, shuffle=True))
    assert seen == ids[8:]
    assert_same(results.gather(), expected(ids))
    assert_same(Results(folder).read(), expected(ids))


def test_files_never_choose_code_to_run(tmp_path):
    evaluate(tmp_path, DataLoader(range(1)), data=lambda ids: {"x": ["a"]})[0].finish()
    (file,) = batch_files.files_in(tmp_path)
    (part,) = batch_files.Reader().load(batch_files.entries_of(file))
    (root, container), (path, field) = part.layout

    def rewrite(*layout):
        for old in batch_files.files_in(tmp_path):
            old.unlink()
        batch_files.write(
            tmp_path, batch_files.run_of(file), [(part._replace(layout=layout), Label(0))]
        )

    rewrite((root, container._replace(dtype="builtins:print")), (path, field))
    assert Results(tmp_path).read() == {"x": ["a"]}
    rewrite((root, container), (path, field._replace(encoding="list")))
    with refused("which is not read"):
        Results(tmp_path)
    (tmp_path / "gatherlib.json").write_text('{"format": 3}')
    with refused("format 3.*Upgrade"):
        Results(tmp_path)


def test_arguments_that_make_no_sense(tmp_path):
    loader = numbers(3, 1)
    with refused("needs `folder=`"):
        Collector(loader, resume="a")
    with refused("must be a name"):
        Collector(loader, folder=tmp_path, resume=True)
    with refused("Create it just before"):
        for batch in loader:
            Collector(loader, folder=tmp_path).add(batch)


@pytest.mark.ranks(2)
def test_a_recomputed_piece_is_not_taken_for_its_damaged_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_FILE_BYTES", 1)
    evaluate(tmp_path, DataLoader(range(4)))[0].finish()
    everyones("finished")
    if rank() == 0:
        batch_files.files_in(tmp_path)[1].write_bytes(b"torn")
    everyones("damaged")
    evaluate(tmp_path, DataLoader(range(4)))[0].finish()
    assert Results(tmp_path).read()["id"].tolist() == [0, 1, 2, 3]


def test_the_stored_pad_value_is_that_of_the_latest_run(tmp_path):
    interrupted(tmp_path, DataLoader(range(3)), data=lambda ids: torch.ones(1, ids + 1))
    loader = numbers(3, 1)
    results = Collector(loader, folder=tmp_path, resume="model-a", pad_value=np.int64(-1))
    for ids in loader:
        results.add(torch.ones(1, ids + 1))
    assert results.gather()[0].tolist() == Results(tmp_path).read()[0].tolist() == [1, -1, -1]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("sharded", [False, True])
def test_a_folder_is_not_resumed_with_other_samples(sharded, tmp_path):
    own = range(20 * rank() * sharded, 20 * rank() * sharded + 12)

    def noisy(ids):
        noise = np.random.default_rng()
        dataset = Mapped(ids, lambda i: (i, noise.random()))
        return DataLoader(dataset, 2, collate_fn=lambda rows: torch.tensor([i for i, _ in rows]))

    interrupted(tmp_path, noisy(own), sharded=sharded)
    with refused(r"results of other data: sample\[0\].*listdir.*check_data=False"):
        evaluate(tmp_path, noisy(own[::-1]), sharded=sharded)
    ids = evaluate(tmp_path, noisy(own), sharded=sharded)[0].gather()["id"]
    assert sorted(ids.tolist()) == sorted(set(flat(everyones(own))))


def test_files_of_another_run_are_never_read(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    evaluate(old, DataLoader(range(8)), key="old", data=lambda ids: ids)[0].finish()
    interrupted(new, DataLoader(range(8)), key="new", data=lambda ids: ids + 100)
    shutil.copytree(new, old, dirs_exist_ok=True)
    assert Results(old, partial=True).read().tolist() == [100, 101]
    results, seen = evaluate(old, DataLoader(range(8)), key="new", data=lambda ids: ids + 100)
    assert seen == list(range(2, 8)) and results.gather().tolist() == list(range(100, 108))


def test_an_old_job_that_still_writes_does_not_reach_the_new_run(tmp_path):
    loader = numbers(4, 1)
    old, batches = Collector(loader, folder=tmp_path / "a", resume="old"), iter(loader)
    old.add(next(batches))
    old.gather(partial=True)
    shutil.rmtree(tmp_path / "a")

    def new_job():
        forget_the_parents_folders()
        evaluate(tmp_path / "a", DataLoader(range(4)), data=lambda ids: ids + 100)[0].finish()

    run_on_ranks(1, new_job)
    for batch in batches:
        old.add(batch)
    with refused("cannot be read"):  # Its first batch went with the folder.
        old.gather(partial=True)
    assert len(batch_files.files_in(tmp_path / "a")) == 2
    assert Results(tmp_path / "a").read().tolist() == [100, 101, 102, 103]


def test_two_runs_of_format_1_in_one_folder_are_refused(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "copy")
    other = packing.pack({(): torch.ones(2)}, place=0, keep="disk")
    (entry,) = batch_files.write(folder, "0" * 32, [(other, Label(0))])
    entry.file.rename(entry.file.with_name(entry.file.name.replace("0" * 32 + "-", "")))
    with refused("different results for batch 0"):
        Results(folder, partial=True)


def test_reading_ahead_is_refused_before_a_batch_is_stored_in_the_wrong_place(tmp_path):
    loader = numbers(9, 1)
    results = Collector(loader, folder=tmp_path)
    with refused("not given the first batch.*step="):
        for batch, _ in itertools.pairwise(loader):
            results.add(batch)


def test_a_file_system_without_locks(tmp_path, monkeypatch, caplog):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "lockf", unsupported)
    interrupted(tmp_path, DataLoader(range(5)))
    assert (
        evaluate(tmp_path, DataLoader(range(5)))[1] == [2, 3, 4] and "no file locks" in caplog.text
    )


def forget_the_parents_folders():
    """After it, a fork is like another job."""
    sys.modules["gatherlib.storage.folder"]._open_here.clear()
    sys.modules["gatherlib.storage.metadata"]._locks_here.clear()
