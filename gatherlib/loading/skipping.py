"""Passes over what an earlier run has done, and checks that it drew the same batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from gatherlib.errors import GatherError
from gatherlib.loading import randomness
from gatherlib.loading.dealing import Batch, Turn
from gatherlib.loading.options import Replay


def after(turns: Iterable[Turn], steps: int, order: int | None) -> Iterator[Turn]:
    """Make the first `steps` turns idle. The last of them must have `order`, if that is given."""
    reached = not steps
    for turn in turns:
        if turn.number == steps - 1:
            reached = True
            if order not in (None, turn.order):
                raise _changed(f"the first {steps} steps differ")
        yield turn._replace(idle=True) if turn.number < steps else turn
    if order is not None and not reached:
        raise _changed(f"it has fewer than {steps} steps")


def without_done(
    batches: Iterable[Batch], done: Mapping[int, int], is_mine: Callable[[int], bool] | None
) -> Iterator[Batch]:
    """Leave out the batches in `done`, which gives the fingerprint for each place."""
    missing = sum(1 for _ in filter(is_mine, done)) if is_mine else len(done)
    for batch in batches:
        if batch.place not in done:
            yield batch
        elif done[batch.place] == batch.fingerprint:
            missing -= 1
        else:
            raise _changed(f"batch {batch.place} has other samples")
    if missing:
        raise _changed("it has fewer batches")


def check_generators(replay: Replay, sources: list[randomness.Source]) -> None:
    if len(replay.random) not in (0, randomness.GLOBAL_SOURCES, len(sources)):
        raise _changed("it holds other random number generators")


def _changed(how: str) -> GatherError:
    return GatherError(
        f"The loader does not give the batches of the saved run: {how}. Use the same data, "
        "sampler and batch size, or start afresh."
    )
