"""Takes up a pass that was interrupted, and checks that it has the batches that it had then."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gatherlib.errors import GatherError
from gatherlib.loading.sources import random_state
from gatherlib.loading.sources.random_state import GLOBAL_RNGS, Rng
from gatherlib.passes.step import Step
from gatherlib.passes.turns import Batch, Turn


@dataclass(frozen=True)
class Resume:
    """What is done of a pass. With nothing done, it asks for a pass that can be drawn again."""

    random: list[Any] = field(default_factory=list)
    """States for the first so many generators. The others are taken as they are."""
    steps: int = 0
    pass_fingerprint: int | None = None
    """What the last of those steps must have."""
    stored: Mapping[int, int] = field(default_factory=dict)
    """The fingerprint of each batch that need not be dealt again, by its place."""
    asked_by: tuple[object, ...] = ()
    """A token of each folder that it serves."""

    def together_with(self, other: "Resume") -> "Resume":
        """Return one for both, which skips the batches that both have."""
        stored = {place: mark for place, mark in self.stored.items() if place in other.stored}
        random, asked_by = other.random or self.random, other.asked_by + self.asked_by
        return Resume(random, stored=stored, asked_by=asked_by)

    def restore(self, rngs: list[Rng], states: list[Any]) -> list[Any]:
        """Return `states` with the saved ones in their place."""
        if len(self.random) not in (0, GLOBAL_RNGS, len(rngs)):
            raise _changed("it holds other random number generators")
        return [*self.random, *states[len(self.random) :]]

    def without_stored(
        self, batches: Iterable[Batch], is_mine: Callable[[int], bool] = lambda place: True
    ) -> Iterable[Batch]:
        """Leave out the stored batches. Raises GatherError if they are not as they were."""
        return self._unstored(batches, sum(map(is_mine, self.stored))) if self.stored else batches

    def after_steps(self, turns: Iterable[Turn]) -> Iterator[Turn]:
        """Make the turns that have been run idle. Raises GatherError if they have changed."""
        reached = not self.steps
        for turn in turns:
            if turn.number == self.steps - 1:
                reached = True
                if self.pass_fingerprint not in (None, turn.pass_fingerprint):
                    raise _changed(f"the first {self.steps} steps differ")
            yield turn._replace(idle=True) if turn.number < self.steps else turn
        if self.pass_fingerprint is not None and not reached:
            raise _changed(f"it has fewer than {self.steps} steps")

    def _unstored(self, batches: Iterable[Batch], missing: int) -> Iterator[Batch]:
        for batch in batches:
            if batch.place not in self.stored:
                yield batch
            elif self.stored[batch.place] == batch.fingerprint:
                missing -= 1
            else:
                raise _changed(f"batch {batch.place} has other samples")
        if missing:
            raise _changed("it has fewer batches")


def position_after(step: Step, ranks: str) -> dict[str, Any]:
    """Return the position that follows `step`, in values that JSON and `torch.load` accept.

    `ranks` says who can take it up. The keys are part of the stored formats.
    """
    random = random_state.to_text(step.origin.random_at_start)
    return {
        "seat": ranks,
        "steps": step.number + 1,
        "order": step.pass_fingerprint,
        "random": random,
    }


def from_position(saved: Mapping[str, Any], ranks: str) -> Resume:
    """The inverse of `position_after`. Raises GatherError if it was saved for other ranks."""
    if saved["seat"] != ranks:
        raise GatherError(
            f"The position was saved for {saved['seat']}, but this is {ranks}. Resume on "
            "the same ranks. With sharded data, each rank saves and loads its own."
        )
    return Resume(random_state.from_text(saved["random"]), saved["steps"], saved["order"])


def _changed(how: str) -> GatherError:
    return GatherError(
        f"The loader does not give the batches of the saved run: {how}. Use the same data, "
        "sampler and batch size, or start afresh."
    )
