"""Training through the drop-in is Accelerate's, bit for bit."""

import itertools
import random

import accelerate
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gatherlib
from gatherlib.integrations import accelerate as drop_in
from gatherlib.integrations.accelerate.saved_state import is_within_a_pass

from ranks import rank, refused, seed_all
from samples import SizedStream, Stream, flat, plain

pytestmark = [pytest.mark.slow, pytest.mark.ranks(2)]


def accelerator_of(library, steps=1, **options):
    accelerate.state.GradientState._reset_state()
    config = library.DataLoaderConfiguration(**options)
    return library.Accelerator(
        cpu=True, gradient_accumulation_steps=steps, dataloader_config=config
    )


def samples(count):
    return list(torch.arange(2.0 * count).view(-1, 2) / count)


def run(library, seed, ranks):
    """A seeded script, with evaluations between its epochs. Returns all that it has seen."""
    dice = random.Random(seed)
    seed_all(seed)
    kind, split = dice.choice([list, list, Stream, SizedStream]), dice.random() < 0.2
    size, shuffle = (
        dice.randint(2, 4) * (ranks if split else 1),
        kind is list and dice.random() < 0.6,
    )
    options = {"split_batches": split, "use_seedable_sampler": dice.random() < 0.2}
    options["dispatch_batches"] = dice.choice([None, None, False, True])
    accelerator = accelerator_of(library, dice.randint(1, 3), **options)
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    data = kind(samples(dice.randrange(size * ranks, 40)))
    train = DataLoader(data, size, shuffle or None, drop_last=dice.random() < 0.3)
    valid = DataLoader(dice.choice([list, Stream])(samples(2 * size * ranks)), size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    model, optimizer, train, valid, schedule = accelerator.prepare(
        model, optimizer, train, valid, schedule
    )
    is_late = shuffle and dice.random() < 0.3  # `train()` is called inside the loop.
    log = [None if kind is Stream else len(train)]
    for epoch in range(3):
        model.train(not is_late)
        for batch in (
            library.skip_first_batches(train, 1) if epoch == 1 and seed % 3 == 0 else train
        ):
            model.train()
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(batch).square().mean())
                optimizer.step(), schedule.step(), optimizer.zero_grad()
            log += [batch, accelerator.gather(batch), accelerator.reduce(loss.detach(), "mean")]
            if accelerator.sync_gradients:
                log += [accelerator.gather_for_metrics(loss.detach()), schedule.get_last_lr()]
        model.eval()
        for batch in valid:
            with torch.no_grad():
                log.append(accelerator.gather_for_metrics(model(batch)))
    return plain([log, list(model.parameters()), torch.get_rng_state()])


@pytest.mark.ranks(1, 2, 3)
def test_any_run_ends_with_accelerates_weights(ranks):
    for seed in range(30 * ranks, 30 * ranks + 30):
        assert run(drop_in, seed, ranks) == run(accelerate, seed, ranks), f"with seed {seed}"


@pytest.mark.parametrize("stop", [2, 5])
def test_a_run_that_accelerate_began_goes_on_unchanged(stop, tmp_path):
    def job(library, resumes):
        seed_all(0)
        accelerator, model = accelerator_of(library, use_stateful_dataloader=True), nn.Linear(2, 1)
        parts = (
            model,
            torch.optim.Adam(model.parameters()),
            DataLoader(samples(13), 2, shuffle=True),
        )
        model, optimizer, loader = accelerator.prepare(*parts)
        optimizer.step()
        if resumes:
            accelerator.load_state(tmp_path, map_location="cpu")
        for step, batch in enumerate(itertools.chain(loader, loader), 1):
            accelerator.backward(model(batch).sum())
            optimizer.step(), optimizer.zero_grad()
            if step == stop and not resumes:
                accelerator.save_state(tmp_path)
                accelerator.wait_for_everyone()
        return plain([step, list(model.parameters()), loader.state_dict()])

    job(accelerate, resumes=False)
    assert job(drop_in, resumes=True) == job(accelerate, resumes=True)


def left_in_training_mode(data, size=4, **options):
    accelerator = accelerator_of(drop_in)
    return accelerator, accelerator.prepare(nn.Linear(1, 1), DataLoader(data, size, **options))[1]


@pytest.mark.parametrize("call", ["gather", "gather_for_metrics"])
@pytest.mark.parametrize(
    "data, options", [(range(99), {"sampler": range(11)}), (Stream(range(11)), {})]
)
def test_an_evaluation_that_is_taken_for_training_has_exact_rows(call, data, options):
    accelerator, loader = left_in_training_mode(data, **options)
    assert flat(map(getattr(accelerator, call), loader)) == list(range(11))


@pytest.mark.parametrize(
    "data, options, evaluate",
    [
        (range(11), {}, lambda a, loader: [a.gather_for_metrics(b.sum()) for b in loader]),
        (range(3), {}, lambda a, loader: [a.gather(b) for b in loader]),
        (range(11), {}, lambda a, loader: [a.reduce(b.sum()) for b in loader]),
        (range(11), {}, lambda a, loader: a.reduce(sum(b.sum() for b in loader))),
        (range(11), {}, lambda a, loader: a.gather(torch.cat(list(loader)))),
        (range(21), {"drop_last": True}, lambda a, loader: list(map(a.gather_for_metrics, loader))),
        (
            Stream(range(11)),
            {"drop_last": True},
            lambda a, loader: list(map(a.gather_for_metrics, loader)),
        ),
    ],
)
def test_or_it_is_refused(data, options, evaluate):
    accelerator, loader = left_in_training_mode(data, **options)
    with refused("taken for training.*no_grad"):
        evaluate(accelerator, loader)


@pytest.mark.parametrize("kind", [list, Stream])
def test_its_data_is_compared_too(kind):
    accelerator, loader = left_in_training_mode(kind(range(rank(), 22, 2)))
    with refused("different data|not the same on every rank"):
        list(map(accelerator.gather_for_metrics, loader))


def test_logs_go_on_around_an_evaluation_but_its_total_is_refused():
    accelerator = accelerator_of(drop_in)
    loaders = DataLoader(samples(16), 2), DataLoader(samples(5), 2)
    model, train, valid = accelerator.prepare(nn.Linear(2, 1), *loaders)
    for step, batch in enumerate(train):
        accelerator.backward(loss := model(batch).sum())
        if step == 2:
            model.eval()
            total = sum(batch.sum() for batch in valid)
            with refused("had a filler"):
                accelerator.reduce(total)
            model.train()
        assert len(accelerator.gather(loss.detach())) == 2


def test_a_mean_takes_a_training_loader():
    accelerator, loader = left_in_training_mode(range(11))
    mean = gatherlib.Mean(loader)
    for batch in loader:
        mean.add(batch.sum(), len(batch))
    assert mean.compute() == 5
    assert [window.samples for window in gatherlib.accumulate(loader, 1)] == [8, 3]
    assert set(map(len, loader)) == {4} and accelerator.num_processes == 2


def test_training_outside_training_mode_is_noticed_and_then_left_to_accelerate(caplog):
    accelerator = accelerator_of(drop_in)
    model, loader = accelerator.prepare(nn.Linear(2, 1), DataLoader(samples(5), 4))
    model.eval()
    sizes = []
    for batch in itertools.chain(loader, loader):
        accelerator.backward(model(batch).sum())
        sizes.append(len(accelerate.utils.gather_object([0] * len(batch))))
    assert sizes == [5, 8] and caplog.text.count("Call `model.train()`") == 1


@pytest.mark.ranks(1)
def test_the_private_names_of_accelerate_that_the_drop_in_reads():
    accelerator, model = accelerate.Accelerator(cpu=True), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(range(3)))
    assert (accelerator._models, accelerator._optimizers) == ([model], [optimizer])
    assert accelerator._dataloaders[-1] is loader and loader._non_blocking is False
    assert accelerator._prepare_device_mesh() is None and callable(accelerator._prepare_deepspeed)
    accelerator.gradient_state._add_dataloader(loader)
    assert accelerator.gradient_state.active_dataloader is loader
    accelerator.gradient_state._remove_dataloader(loader)
    assert not accelerator.gradient_state.in_dataloader
    stateful = accelerator_of(accelerate, use_stateful_dataloader=True).prepare(
        DataLoader(range(3))
    )
    within = [is_within_a_pass(stateful.state_dict()) for _ in stateful]
    assert within == [True, True, False]
