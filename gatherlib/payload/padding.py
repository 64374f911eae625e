"""What `pad_value=` and `pad_side=` say of each field."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gatherlib.errors import ArgumentError
from gatherlib.payload.tree import Path


class Padding(NamedTuple):
    """Each is one value for all fields, or a dict with one for each key."""

    value: Any = None
    side: Any = "right"

    def check(self) -> None:
        if self.side != "right" and not all(x in ("left", "right") for x in _values(self.side)):
            raise ArgumentError(
                f"`pad_side` must be 'right' or 'left', or one of those per key, not {self.side!r}."
            )

    def value_for(self, path: Path) -> Any:
        """Return one field's pad value. Of the keys on its path, the innermost that has one counts.

        >>> Padding({"out": 0, "ids": -100}).value_for(("out", "ids"))
        -100
        """
        return _for(path, self.value)

    def place_for(self, path: Path, shape: Sequence[int]) -> tuple[slice, ...]:
        """Return where rows of that shape go within wider ones."""
        if _for(path, self.side) != "left":
            return tuple(map(slice, shape))
        return slice(None), *(slice(-size, None) if size else slice(0) for size in shape[1:])

    def __str__(self) -> str:
        """It is the same on ranks whose dicts have another order."""
        return f"pad_value={_spelled(self.value)}, pad_side={_spelled(self.side)}"


NO_PADDING = Padding()


def padding_of(pad_value: Any, pad_side: Any) -> Padding:
    """Without options it returns `NO_PADDING` itself, which is quick to recognise."""
    return NO_PADDING if pad_value is None and pad_side == "right" else Padding(pad_value, pad_side)


def _for(path: Path, option: Any) -> Any:
    if not isinstance(option, Mapping):
        return option
    found = None
    for key in path:
        if isinstance(option.get(key), Mapping):
            option = option[key]
        else:
            found = option.get(key, found)
    return found


def _values(option: Any) -> Iterator[Any]:
    if isinstance(option, Mapping):
        for inner in option.values():
            yield from _values(inner)
    else:
        yield option


def _spelled(option: Any) -> str:
    if option is None or isinstance(option, str):
        return repr(option)
    if not isinstance(option, Mapping):
        return str(option)
    return "{" + ", ".join(sorted(f"{key!r}: {_spelled(option[key])}" for key in option)) + "}"
