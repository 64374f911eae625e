"""Gathers at each step, and once per pass. Batches divide evenly, so the peers are exact too."""

import pickle

import accelerate
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import Metric

import gatherlib
from gatherlib.integrations.accelerate import Accelerator

from harness import FLOOR, case

BATCH = 32


def batches(job, steps):
    return DataLoader(range(steps * job.size))


def per_step(job, steps, make, theirs=None, ours=gatherlib.gather_for_metrics, floor_bytes=None):
    """`make(place)` gives a batch's data. The loop is timed with its gathers."""
    accelerator = accelerate.Accelerator(cpu=job.is_cpu)
    data = [make(step * job.size + job.rank) for step in range(min(steps, 50))]

    def contender(loader, gather):
        def run(clock):
            with clock.running():
                results = (gather(data[step % 50]) for step, _ in enumerate(loader))
                return [result for step, result in enumerate(results) if step in (0, steps - 1)]

        return run

    theirs = theirs or (lambda accelerator, data: accelerator.gather_for_metrics(data))
    if ours is Accelerator:
        drop_in = Accelerator(cpu=job.is_cpu)
        first = contender(drop_in.prepare(batches(job, steps)), drop_in.gather_for_metrics)
    else:
        first = contender(gatherlib.prepare(batches(job, steps), group=job.group), ours)
    second = contender(accelerator.prepare(batches(job, steps)), lambda x: theirs(accelerator, x))
    contenders = {"gatherlib": first, "Accelerate": second}
    if floor_bytes and job.size > 1:
        contenders[FLOOR] = floor(job, steps, floor_bytes)
    return contenders


def floor(job, calls, size):
    """One bare collective of the same bytes, into memory that is already in use."""
    mine = torch.ones(size, dtype=torch.uint8, device=job.device)
    copies, into = mine.repeat(job.size), mine.repeat(job.size)
    if job.group is not None:
        return lambda clock: [
            clock.call(job.group.Allgather, mine.numpy(), into.numpy()) for _ in range(calls)
        ]
    return lambda clock: [clock.call(dist.all_to_all_single, into, copies) for _ in range(calls)]


def five_tensors(job):
    def make(place):
        ids = torch.arange(BATCH, device=job.device) + place
        logits = ids[:, None] * torch.ones(10, device=job.device)
        return {"id": ids, "label": ids % 10, "pred": ids % 7, "loss": ids / 3, "logits": logits}

    return make


@case("Per step: five small tensors", "gloo2", "gloo4", "nccl2", "alone")
def small(job):
    return per_step(job, 600 // job.size, five_tensors(job), floor_bytes=BATCH * 68)


@case("Per step: two ragged id tensors and strings", "gloo2", "gloo4", "nccl2")
def ragged(job):
    def make(place):
        ids = [torch.full((BATCH, 20 + place * k % 41), place, device=job.device) for k in (7, 11)]
        return *ids, [f"sentence {place} {i} " * 5 for i in range(BATCH)]

    def theirs(accelerator, data):
        ids = accelerator.pad_across_processes(data[:2], dim=1)
        texts = accelerator.gather_for_metrics(data[2], use_gather_object=True)
        return *accelerator.gather_for_metrics(ids), texts

    def ours(data):
        return gatherlib.gather_for_metrics(data, pad_value=0)

    return per_step(job, 400 // job.size, make, theirs, ours, floor_bytes=23_000)


def logits(job, steps, rows):
    def make(place):
        return torch.full((rows, 68, 32_128), float(place), device=job.device)

    return per_step(job, steps, make, floor_bytes=rows * 68 * 32_128 * 4)


@case("Per step: 35 MB of logits", "gloo2", "nccl2")
def large(job):
    return logits(job, 4, 4)


@case("Per step: 350 MB of logits", "gloo2", rounds=3)
def ten_times_larger(job):
    return logits(job, 1, 40)


@case("Per step: one small tensor", "gloo2", "gloo4", "mpi2", "nccl2", rounds=15)
def single(job):
    def make(place):
        return torch.arange(BATCH, device=job.device) + place

    return per_step(job, 1000 // job.size, make, floor_bytes=BATCH * 8)


@case("Per step: five small tensors, through the drop-in", "gloo2")
def drop_in(job):
    return per_step(job, 300, five_tensors(job), ours=Accelerator)


@case("Per step: one small tensor, through the drop-in", "gloo2", rounds=15)
def drop_in_single(job):
    return per_step(job, 500, lambda place: torch.arange(BATCH) + place, ours=Accelerator)


@case("Per step: 200 fields", "gloo2")
def wide(job):
    return per_step(job, 15, lambda place: {k: torch.arange(BATCH) + place for k in range(200)})


@case("Per step: one tensor that jumps between 256 B and 2 MB", "gloo2")
def jumping(job):
    sizes = [32, 32, 25_000, 32, 2000, 32, 32, 250_000, 32, 300]
    return per_step(job, 200, lambda place: torch.arange(sizes[place // job.size % 10]) + place)


@case("Per step: 100,000 small records", "gloo2", rounds=5)
def records(job):
    def make(place):
        return [{"id": i, "score": i / 3, "label": f"c{i % 9}"} for i in range(100_000)]

    def bare(clock):
        """Pickling this rank's rows and unpickling every rank's, with no transport."""
        for _ in range(2):
            pickled = clock.call(pickle.dumps, rows)
            clock.call(lambda raw: [pickle.loads(raw) for _ in range(job.size)], pickled)

    rows = make(0)
    return per_step(job, 2, make, lambda a, data: a.gather_for_metrics(data, True)) | {FLOOR: bare}


def collecting(job, data, **options):
    loader = gatherlib.prepare(batches(job, len(data)), group=job.group)

    def run():
        results = gatherlib.Collector(loader, **options)
        for step, _ in enumerate(loader):
            results.add(data[step])
        return results.gather()

    return lambda clock: clock.call(run)


def own_share(steps):
    """The loader of a peer that has none. It has one rank's batches, and nothing to deal."""
    return DataLoader(range(steps))


def in_order(parts):
    """The batches of one process, from each rank's list."""
    return [batch for turn in zip(*parts, strict=True) for batch in turn]


def at_the_end(data):
    """As detectron2 does. It skips the copy that keeps a result safe from later changes."""

    def run():
        parts, steps = [None] * dist.get_world_size(), enumerate(own_share(len(data)))
        dist.all_gather_object(parts, [{k: v.cpu() for k, v in data[i].items()} for i, _ in steps])
        return {key: torch.cat([batch[key] for batch in in_order(parts)]) for key in data[0]}

    return lambda clock: clock.call(run)


@case("300 small steps through Collector", "gloo2", "nccl2")
def collector_small(job):
    data = [five_tensors(job)(step * job.size + job.rank) for step in range(300)]
    accelerator = accelerate.Accelerator(cpu=job.is_cpu)
    loader = accelerator.prepare(batches(job, 300))

    def theirs():
        steps = [accelerator.gather_for_metrics(data[i]) for i, _ in enumerate(loader)]
        return {key: torch.cat([step[key] for step in steps]).cpu() for key in data[0]}

    return {
        "gatherlib": collecting(job, data),
        "Accelerate": lambda clock: clock.call(theirs),
        "all_gather_object": at_the_end(data),
        FLOOR: floor(job, 1, 300 * BATCH * 68),
    }


@case("60 MB a rank through Collector", "gloo2", "nccl2")
def collector_large(job):
    data = [
        {"x": torch.full((BATCH, 4700), float(step * job.size + job.rank), device=job.device)}
        for step in range(100)
    ]
    bare = floor(job, 1, 100 * BATCH * 4700 * 4)
    return {"gatherlib": collecting(job, data), "all_gather_object": at_the_end(data), FLOOR: bare}


class Listed(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("scores", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, scores, labels):
        self.scores.append(scores)
        self.labels.append(labels)

    def compute(self):
        return self.scores, self.labels


@case("1,000 small batches as a list state", "gloo2", "nccl2", rounds=15)
def list_state(job):
    def make(place):
        labels = torch.full((20 + place * 7 % 25,), place, device=job.device)
        return labels[:, None] * torch.ones(10, device=job.device), labels

    data = [make(step * job.size + job.rank) for step in range(1000)]

    def theirs(clock):
        metric = Listed().to(job.device)
        with clock.running():
            for step, _ in enumerate(own_share(1000)):
                metric.update(*data[step])
            scores, labels = metric.compute()
        order = labels.argsort(stable=True)  # It goes rank by rank. Sorting that is not timed.
        return scores[order].cpu(), labels[order].cpu()

    def bare(clock):
        """A copy of each tensor, which keeps it safe from later changes, and one collective."""
        for scores, labels in data:
            clock.call(lambda a, b: (a.clone(), b.clone()), scores, labels)
        floor(job, 1, 1000 * 32 * 48)(clock)

    return {"gatherlib": collecting(job, data), "torchmetrics": theirs, FLOOR: bare}
