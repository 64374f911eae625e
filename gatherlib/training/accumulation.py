"""`accumulate`: the batches of a run, grouped into optimizer steps."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import count as naturals
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.exchange import engine
from gatherlib.groups import as_group
from gatherlib.loading.loader import PreparedLoader, prepared_in
from gatherlib.loading.prepare import prepare
from gatherlib.loading.resume import Resume, from_position, position_after
from gatherlib.loading.sources import fingerprint, random_state, samplers
from gatherlib.passes.step import Step
from gatherlib.passes.turns import Turn, samples_in
from gatherlib.payload.rows import common_rows, select_rows
from gatherlib.planning.steps import Schedule, Tail, check_count
from gatherlib.training.window import Window

T = TypeVar("T")

_FORMAT = 1


def accumulate(
    loader: Iterable[T],
    steps: int,
    *,
    epochs: int | None = None,
    max_steps: int | None = None,
    batches_per_epoch: int | None = None,
    count: Callable[[T], Any] | None = None,
    tail: Tail = "flush",
) -> "Accumulation[T]":
    """Yield a `Window` of `steps` batches for each optimizer step. It calls `set_epoch`.

    Args:
        loader: A prepared loader. In a world of one, any loader.
        steps: The batches on each rank in a full window.
        epochs: By default one, or as many as `max_steps` needs.
        max_steps: Stop after so many windows.
        batches_per_epoch: A stream's length, from `count_batches`. It only serves `window.epoch`.
        count: A batch's weight in the loss, such as its tokens. By default, its samples.
        tail: An epoch's last batches, if they do not fill a window: "flush" makes a short window,
            "carry" takes them into the next epoch, and "drop" leaves them out.

    >>> [(window.step, window.epoch, len(window)) for window in accumulate(range(10), 4)]
    [(1, 0.4, 4), (2, 0.8, 4), (3, 1.0, 2)]
    """
    schedule = Schedule(steps, epochs, max_steps, tail)
    if batches_per_epoch is not None:
        check_count("`batches_per_epoch`", batches_per_epoch, least=0)
    prepared = prepared_in(loader)
    if prepared is None:
        if as_group(None).size > 1:
            raise ArgumentError("Every rank would train on all the data. Pass `prepare(loader)`.")
        prepared = prepare(loader)
    if not prepared.even_steps:
        raise ArgumentError(
            "`accumulate` needs every rank in every step. Prepare the loader without "
            "even_steps=False or balance=True."
        )
    return Accumulation(prepared, schedule, batches_per_epoch, count)


@dataclass(frozen=True)
class _Progress:
    step: int = 0
    epoch: int = 0
    samples_seen: int = 0
    count_seen: float = 0
    length: int | None = None
    """The batches in the latest epoch that has ended."""


class Accumulation(Generic[T]):
    """Iterate over it for the windows. After a `break`, a new loop goes on from there."""

    def __init__(
        self,
        loader: PreparedLoader[T],
        schedule: Schedule,
        batches_per_epoch: int | None,
        count: Callable[[T], Any] | None,
    ) -> None:
        self._loader, self._schedule, self._count = loader, schedule, count
        self._given_length = batches_per_epoch
        self._progress = _Progress()
        self._latest: Step | None = None
        self._loaded: Mapping[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest window, in values that JSON and `torch.load` accept."""
        return {
            "format": _FORMAT,
            "plan": self._plan(),
            "progress": asdict(self._progress),
            "position": self._position(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the batches that the saved run would have had next."""
        if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
            raise ArgumentError("This is not a `state_dict` of this version of `accumulate`.")
        plan = self._plan()
        if changes := [key for key in plan if state["plan"].get(key) != plan[key]]:
            found = ", ".join(
                f"{key} was {state['plan'].get(key)}, is {plan[key]}" for key in changes
            )
            raise ArgumentError(f"The plan has changed: {found}. Resume with the saved run's plan.")
        self._progress = _Progress(**state["progress"])
        self._latest, self._loaded = None, state["position"]

    def __iter__(self) -> Iterator[Window[T]]:
        schedule = self._schedule
        if self._progress.step == schedule.max_steps:
            return
        held: list[tuple[Step, T]] = []
        for now, step, batch in self._batches():
            held.append((step, batch))
            is_final = step.last and now.epoch + 1 == schedule.epoch_limit
            flushes = schedule.tail == "flush" or (schedule.tail == "carry" and is_final)
            if len(held) == schedule.steps or (step.last and flushes):
                yield self._window(held, now)
                held = []
                if self._progress.step == schedule.max_steps:
                    return
            elif step.last and schedule.tail == "drop":
                if step.number + 1 < schedule.steps and schedule.epoch_limit is None:
                    raise schedule.never_ends(step.number + 1)
                held = []

    def _position(self) -> Mapping[str, Any] | None:
        latest = self._latest
        return position_after(latest, self._loader.resumable_by) if latest else self._loaded

    def _plan(self) -> dict[str, Any]:
        loader, original = self._loader, self._loader.original
        is_comparable = samplers.is_indexed(original) and not loader.sharded
        return asdict(self._schedule) | {
            "batches_per_epoch": self._given_length,
            "ranks": loader.group.size,
            "batch_size": getattr(original, "batch_size", None),
            "the data": fingerprint.describe(loader.dataset) if is_comparable else None,
        }

    def _batches(self) -> Iterator[tuple["_Epoch", Step, T]]:
        loader, limit, length = self._loader, self._schedule.epoch_limit, self._progress.length
        saved = self._position()
        resume = from_position(saved, loader.resumable_by) if saved else Resume()
        for epoch in naturals(self._progress.epoch):
            if limit is not None and epoch >= limit:
                return
            loader.set_epoch(epoch)
            batches = loader.start_pass(resume)
            now = _Epoch(epoch, self._length(epoch, length, batches.record.last_turn), length)
            length = resume.steps
            for step, batch in batches:
                length = step.number + 1
                if epoch == 0:
                    self._check_given_length(length, step.last)
                yield now, step, batch
            if not length and (limit is None or now.earlier_length):
                raise _used_up(epoch) if epoch else self._schedule.never_ends(0)
            # Each epoch draws on from the one before, whatever random numbers the model has used.
            resume = Resume(batches.random.states[: random_state.GLOBAL_RNGS])

    def _length(self, epoch: int, earlier: int | None, last: Turn | None) -> int | None:
        if self._given_length is not None and epoch == 0:
            return self._given_length
        if last:  # It has been drawn whole, since a sampler's `len` may be an estimate.
            return last.number + 1
        if samplers.is_stream(self._loader.original):  # A packed stream's `len` is not its length.
            return earlier
        return samplers.length_of(self._loader) or earlier

    def _check_given_length(self, batches: int, ends: bool) -> None:
        given = self._given_length
        if given is not None and (batches == given) != ends:
            raise ArgumentError(
                f"batches_per_epoch is {given}, but the epoch has {batches if ends else 'more'}. "
                "Take it from `count_batches` of the prepared loader, or leave it out."
            )

    def _window(self, held: list[tuple[Step, T]], now: "_Epoch") -> Window[T]:
        before, last = self._progress, held[-1][0]

        def own_counts() -> tuple[int, float, bool]:
            real = [(step, batch) for step, batch in held if not step.filler]
            samples = sum(samples_in(step.rows) for step, _ in real)
            if self._count is None:
                return samples, samples, all(_has_its_samples(*pair) for pair in real)
            return samples, _total(self._count(_real_rows(*pair)) for pair in real), True

        call = engine.Call(f"counting window {before.step + 1}", last.pass_fingerprint)
        samples, counts, known = zip(
            *engine.share_result(self._loader.group, call, own_counts), strict=True
        )
        self._latest = last
        self._progress = after = replace(
            before,
            step=before.step + 1,
            epoch=now.epoch,
            samples_seen=before.samples_seen + sum(samples),
            count_seen=before.count_seen + sum(counts),
            length=now.earlier_length,
        )
        totals = sum(samples), sum(counts), after.samples_seen, after.count_seen
        return Window(after.step, now.fraction(last), *totals, self._loader, held, all(known))


@dataclass(frozen=True)
class _Epoch:
    epoch: int
    length: int | None
    earlier_length: int | None

    def fraction(self, step: Step) -> float | None:
        done = step.number + 1
        if step.last:
            return self.epoch + 1.0
        if self.length is None or done >= self.length:
            return None
        return (self.epoch * self.length + done) / self.length  # One division, so 1.1 is 1.1.


def _has_its_samples(step: Step, batch: Any) -> bool:
    if step.size is None:
        return False
    return step.collated.is_default or (common_rows(batch) or step.size) >= step.size


def _real_rows(step: Step, batch: Any) -> Any:
    if step.rows == step.size:
        return batch
    return select_rows(batch, list(range(step.rows or 0)), step.size)


def _total(counts: Iterable[Any]) -> float:
    # Tensors are added up on their device, so that the host waits for it once.
    total: Any = sum(c.sum() if isinstance(c, (Tensor, np.ndarray)) else c for c in counts)
    total = total.item() if hasattr(total, "item") else total
    if not 0 <= total < math.inf:
        raise ArgumentError(f"`count` must return numbers from 0 up, but they add up to {total}.")
    return total  # type: ignore[no-any-return]


def _used_up(epoch: int) -> GatherError:
    return GatherError(
        f"The loader gave no batch in epoch {epoch}, so it can be read only once. Make `__iter__` "
        "start from the beginning each time."
    )
