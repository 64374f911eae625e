"""`Step`: what a prepared loader says about one batch."""

from typing import Any

from gatherlib.passes.labels import Label, as_bytes
from gatherlib.passes.record import Pass
from gatherlib.passes.seeds import short_seed
from gatherlib.passes.turns import Turn
from gatherlib.payload.rows import Collated

_SHOWN = ("number", "place", "rows", "size", "filler", "last")


class Step:
    """The batch that a prepared loader has yielded to this rank. It cannot be changed.

    It is neither a tuple nor a dataclass, so that code which moves a batch to a device, and walks
    through those, leaves it whole.
    """

    number: int
    """The step within the pass, from 0. It is the same on every rank."""
    place: int
    """Batches sorted by it are in the order of one process."""
    rows: int | None
    """Real samples: 0 on a filler, None if the loader does not do the batching."""
    size: int | None
    """Samples in the batch, repeats included."""
    filler: bool
    """Whether the batch is a repeat, whose output is dropped."""
    last: bool
    """Whether this is the last round of the pass."""
    round_has_padding: bool
    fingerprint: int
    pass_fingerprint: int
    collated: Collated
    origin: Pass

    def __init__(self, turn: Turn, origin: Pass, collated: Collated) -> None:
        batch, group = turn.batch, origin.group
        vars(self).update(
            number=turn.number,
            place=turn.number * group.size + group.rank if turn.filler else batch.place,
            rows=0 if turn.filler else batch.rows,
            size=batch.size,
            filler=turn.filler,
            last=turn.last,
            round_has_padding=turn.has_padding,
            fingerprint=batch.fingerprint,
            pass_fingerprint=turn.pass_fingerprint,
            collated=collated,
            origin=origin,
            _indices=batch.indices,
        )

    @property
    def indices(self) -> list[Any] | None:
        """The data set's indices of the batch's samples, without repeats. None for a stream."""
        indices = vars(self)["_indices"]
        if indices is None:
            return None
        return indices.tolist() if hasattr(indices, "tolist") else list(indices)

    @property
    def seed(self) -> int:
        """The batch's own seed, on any number of ranks and after a resume. It fits in 32 bits."""
        return short_seed(self.origin.seed, self.place)

    def label(self) -> Label:
        """Return what a Collector keeps of this step."""
        return Label(self.fingerprint, as_bytes(vars(self)["_indices"]))

    def __setattr__(self, name: str, value: Any = None) -> None:
        raise AttributeError("A Step cannot be changed.")

    __delattr__ = __setattr__

    def __deepcopy__(self, memo: Any = None) -> "Step":
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"Step({', '.join(f'{name}={getattr(self, name)}' for name in _SHOWN)})"
