"""The loop of `map_batches`. No rank waits for another in it, yet all stop if one fails."""

import gc
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from torch import Tensor
from tqdm import tqdm

from gatherlib.attribution.loops import LOOPS
from gatherlib.errors import ArgumentError, GatherError, RankLostError
from gatherlib.exchange import engine
from gatherlib.groups import Group, waiting
from gatherlib.groups.alarm import Alarm
from gatherlib.mapping.jobs import Job
from gatherlib.passes.step import Step

_ITEMS_SHOWN = 64
_END = object()
_MARKS_OF_SHARDING = ("placements", "_is_flat_param", "ds_id")


def run(function: Callable[[Any], Any], job: Job, progress: bool | None) -> None:
    """Do this rank's batches. Raises GatherError on every rank if any has failed."""
    group = job.loader.group
    alarm = Alarm(group, engine.from_first([group], "map_batches", lambda: uuid.uuid4().hex))
    with _bar(job, progress) as bar:
        with closing(iter(job.loader)) as batches:
            failure, has_stopped = _loop(function, job, batches, alarm, bar)
        if record := job.loader.log.latest_pass:
            LOOPS.note_used(record)  # So that no later gather is taken to be of it
        try:
            job.results.flush()
        except GatherError as error:
            failure = failure or error
        try:
            if failure or has_stopped:
                alarm.sound(str(failure or "Another rank has failed."), _has_sharded_weights())
            else:
                alarm.arrive()
            _raise_on_all(group, failure)
        except RankLostError as error:
            raise error from (failure or error.__cause__)
        bar.update((job.total or bar.n) - bar.n)


def _loop(
    function: Callable[[Any], Any], job: Job, batches: Iterator[Any], alarm: Alarm, bar: Any
) -> tuple[GatherError | None, bool]:
    """Returns this rank's failure, and whether it has stopped early."""
    loader, group = job.loader, job.loader.group
    # Ranks that meet at each step must leave the loop at the same one.
    in_step = [
        x for x in (group.peers, group if loader.sharded and loader.even_steps else None) if x
    ]
    units_per_step = job.units_per_batch * (1 if loader.options.balance else group.size)
    failure = None
    while True:
        step = None
        try:
            batch = next(batches, _END)
            if batch is _END:
                return None, False
            step = loader.step
            job.do(function, batch, step)
        except RankLostError:
            raise
        except Exception as error:  # The user's code may raise anything.
            failure = _failure(error, job, step)
            if group.state.has_announced:
                waiting.withdraw_error(group)
        stops = failure is not None or alarm.is_heard()
        for ranks in in_step:
            stops = any(engine.share(ranks, "a step of map_batches", stops))
        if stops:
            return failure, True
        if not bar.disable and step:
            done = job.resumed + (step.number + 1) * units_per_step
            bar.update(min(done, job.total or done) - bar.n)


def _failure(error: Exception, job: Job, step: Step | None) -> GatherError:
    if step is None and isinstance(error, GatherError):
        return error
    where = "while it loaded a batch"
    if step and (indices := job.indices(step)) is not None:
        more = f" and {len(indices) - _ITEMS_SHOWN} more" * (len(indices) > _ITEMS_SHOWN)
        where = f"on the items {indices[:_ITEMS_SHOWN]}{more}"
    elif step:
        where = f"on batch {step.place}"
    cause = error if isinstance(error, GatherError) else f"{error!r}."
    cls = ArgumentError if isinstance(error, ArgumentError) else GatherError
    failure = cls(f"`map_batches` failed {where}: {cause}")
    failure.__cause__ = error
    return failure


def _has_sharded_weights() -> bool:
    """Whether this process holds any of FSDP's or ZeRO-3's. The function does not say."""
    tensors = (x for x in gc.get_objects() if issubclass(type(x), Tensor))
    return any(hasattr(x, name) for x in tensors for name in _MARKS_OF_SHARDING)


def _raise_on_all(group: Group, failure: GatherError | None) -> None:
    def check() -> None:
        if failure:
            raise failure

    call = engine.Call("the end of map_batches", may_wait_long=True)
    with_peers = partial(engine.share_result, group.peers, call, check) if group.peers else check
    try:
        engine.share_result(group, call, with_peers)
    except GatherError as error:
        raise error from (failure.__cause__ if failure else error.__cause__)


def _bar(job: Job, progress: bool | None) -> Any:
    """The first rank shows it. It knows from its own step how far the others are."""
    group = job.loader.group
    is_first = group.rank == 0 and not (group.peers and group.peers.rank)
    return tqdm(
        total=job.total,
        initial=job.resumed,
        unit=f" {job.unit}",
        postfix=f"{job.resumed:,} resumed" if job.resumed else None,
        disable=None if is_first and progress is None else not (is_first and progress),
    )
