"""The batches of one optimizer step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.groups import devices
from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.reader import LoopIterator
from gatherlib.passes.step import Step
from gatherlib.payload.rows import split_batch

T = TypeVar("T")


@dataclass(eq=False)
class Window(Generic[T]):
    """Iterate over it for this rank's batches. The counts are over all ranks, without padding."""

    step: int
    """The optimizer steps that are done once this one is: 1 for the first window."""
    epoch: float | None
    """The epochs that are done once this step is. None while an epoch's length is not known."""
    samples: int
    count: float
    """The sum of `count(batch)`, or else `samples`."""
    samples_seen: int
    count_seen: float
    """Like `samples_seen`, since the start of the run and including this window."""

    _loader: PreparedLoader[T] = field(repr=False)
    _batches: list[tuple[Step, T]] = field(repr=False)
    _is_counted: bool = field(repr=False)
    _current: Step | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[T]:
        # To a gather, this is a loop like any other: after it, the window's rows can be gathered.
        started = f"window {self.step}", self._batches[-1][0].origin
        return LoopIterator(self._loader.log, lambda: (*started, self._steps()))

    @property
    def scale(self) -> float:
        """Multiply the current batch's summed loss by this: ranks / `count`, or 0 on a filler.

        DDP, FSDP and ZeRO average the ranks' gradients, and the factor `ranks` undoes that.
        """
        if self._loader.even_batches:
            raise GatherError(
                "With even_batches=True, a batch's summed loss includes its padding. Multiply the "
                "loss of each sample by `window.sample_scales`, and sum that."
            )
        steps = [self._current] if self._current else [step for step, _ in self._batches]
        if len({step.filler for step in steps}) > 1:
            raise GatherError(
                "One of this window's batches is a filler, so they have no common `scale`. Read it "
                "inside `for batch in window`."
            )
        return 0.0 if steps[0].filler else self._scale()

    @property
    def sample_scales(self) -> torch.Tensor:
        """`scale` for each sample of the current batch: 0 for those that are padding."""
        step = self._current
        if step is None or step.size is None or step.rows is None:
            raise GatherError("`sample_scales` needs a batch of known size: read it in the loop.")
        is_real = torch.arange(step.size, device=self._device()) < step.rows
        return is_real * self._scale()

    @property
    def is_last_batch(self) -> bool:
        return self._current is self._batches[-1][0]

    @contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        """Around the forward and backward pass: exchange gradients only after the last batch."""
        if self._current is None:
            raise GatherError("`no_sync` goes inside `for batch in window`, around one batch.")
        is_deepspeed = hasattr(model, "zero_optimization_stage")  # It exchanges as ZeRO needs.
        if is_deepspeed and model.gradient_accumulation_steps() != 1:
            raise GatherError(
                "DeepSpeed would scale the loss again, and skip a short window's step. Set its "
                "gradient_accumulation_steps to 1, and call `engine.step()` once per window."
            )
        wrappers = [] if is_deepspeed else _synchronised_parts(model)
        if self._loader.group.size > 1 and not (is_deepspeed or wrappers):
            raise ArgumentError(
                f"Nothing synchronises this {type(model).__name__}, so each rank would train on "
                "its own batches. Pass the model that DDP, FSDP or DeepSpeed has wrapped. If you "
                "average the gradients yourself, leave `no_sync` out."
            )
        with ExitStack() as stack:
            for wrapper in [] if self.is_last_batch else wrappers:
                if hasattr(wrapper, "no_sync"):
                    stack.enter_context(wrapper.no_sync())
                else:  # FSDP2
                    wrapper.set_requires_gradient_sync(False)
                    stack.callback(wrapper.set_requires_gradient_sync, True)
            yield

    def _device(self) -> torch.device:
        """The batch's. One on the CPU is about to be moved, if the script uses an accelerator."""
        batch = next(batch for step, batch in self._batches if step is self._current)
        tensors = [x for x in split_batch(batch, None).values() if isinstance(x, torch.Tensor)]
        known = [x.device for x in tensors if not x.is_cpu]
        return known[0] if known else devices.in_use() or torch.device("cpu")

    def _scale(self) -> float:
        if not self._is_counted:
            raise GatherError(
                "The samples in a batch are not known: the loader does not do the batching, or "
                "its `collate_fn` gives fewer rows than it got samples. Pass `count=`, a function "
                "of a batch, to `accumulate`."
            )
        return self._loader.group.size / self.count if self.count else 0.0

    def _steps(self) -> Iterator[tuple[Step, T]]:
        try:
            for step, batch in self._batches:
                self._current = step
                yield step, batch
        finally:
            self._current = None


def _synchronised_parts(model: Any) -> list[Any]:
    """The outermost modules of `model` that exchange gradients."""
    if hasattr(model, "no_sync") or hasattr(model, "set_requires_gradient_sync"):
        return [model]
    children = model.children() if isinstance(model, torch.nn.Module) else ()
    return [part for child in children for part in _synchronised_parts(child)]
