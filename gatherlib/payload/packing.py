"""Turns a batch's fields into a layout and buffers, without the rows that are padding."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.groups import Block
from gatherlib.payload.codecs import dense, irregular, json_rows, pickled
from gatherlib.payload.containers import Container, has_state
from gatherlib.payload.spec import FieldSpec, Layout
from gatherlib.payload.tree import Tree, show

Keep: TypeAlias = Literal["memory", "disk"] | None

_PIECE_BYTES = 32 << 20
_NONE = FieldSpec("none")
_CPU = torch.device("cpu")


class PackedBatch(NamedTuple):
    """One batch's data, packed. Batches are joined in the order of `place`."""

    place: int
    layout: Layout
    buffers: list[Block]

    @property
    def size(self) -> int:
        return sum(map(len, self.buffers))


class RankPayload(NamedTuple):
    """All that one rank brings to a gather."""

    batches: list[PackedBatch]
    template: Tree
    """How this rank wants the result: its own containers, and a device for each tensor."""


def pack(
    tree: Tree,
    place: int,
    rows: slice | None = None,
    direct: torch.device | None = None,
    keep: Keep = None,
) -> PackedBatch:
    """Pack the given rows of each field, or all.

    Tensors on the device `direct` stay there. With `keep`, everything is copied to the CPU, and
    a block that is a tensor may still be on its way there. For the disk nothing is pickled.
    Raises ArgumentError for a field that cannot be packed.
    """
    layout = []
    buffers: list[Any] = []
    for path, node in tree.items():
        try:
            if keep == "disk" and path and type(path[-1]) not in (str, int):
                raise json_rows.unstorable(f"a key of type {type(path[-1]).__name__}")
            spec, own = _pack_node(node, rows, direct, keep)
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            advice = " Gather tensors, arrays, or objects that can be pickled."
            if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
                advice = " Free some memory, or gather less at a time."
            reason = error if isinstance(error, GatherError) else f"{error!r}.{advice}"
            raise ArgumentError(f"{show(path)} cannot be gathered: {reason}") from error
        layout.append((path, spec))
        buffers += own
    return PackedBatch(place, tuple(layout), list(map(_kept, buffers)) if keep else buffers)


def in_pieces(sizes: dict[int, int]) -> Iterator[list[int]]:
    """Cut the places of a pass, given with their sizes, into runs that are easy to hold."""
    places: list[int] = []
    held = 0
    for place in sorted(sizes):
        if places and held + sizes[place] > _PIECE_BYTES:
            yield places
            places, held = [], 0
        places.append(place)
        held += sizes[place]
    if places:
        yield places


def template_of(tree: Tree, *, on_cpu: bool = False) -> Tree:
    """Return what `RankPayload.template` needs of `tree`, without any of its data."""

    def hint(node: Any) -> Container | torch.device | None:
        if isinstance(node, Tensor):
            return _CPU if on_cpu else node.device
        return node if isinstance(node, Container) else None

    return {path: hint(node) for path, node in tree.items()}


def _pack_node(
    node: Any, rows: slice | None, direct: torch.device | None, keep: Keep
) -> tuple[FieldSpec, Sequence[Block]]:
    if type(node) is Tensor and rows is None and node.is_cpu and dense.is_dense(node):
        return _tensor_spec(node.dtype, node.shape, False), (dense.to_bytes(node),)
    if isinstance(node, Container):
        return _container_spec(node.name), ()
    if node is None:
        return _NONE, ()
    if isinstance(node, Tensor):
        if type(node) is not Tensor:
            node = dense.local_tensor(node)
            _check_stateless(node)
    elif isinstance(node, np.generic) and not isinstance(node, (str, bytes)):
        node = np.asarray(node)
    elif not isinstance(node, np.ndarray):
        is_rows = isinstance(node, (list, tuple))
        items = list(node if rows is None else node[rows]) if is_rows else [node]
        sequence = "tuple" if isinstance(node, tuple) else "list"
        return _as_objects(
            FieldSpec("list", sequence, (len(items),) if is_rows else ()), items, keep
        )
    elif type(node) is not np.ndarray:
        _check_stateless(node)
    if not dense.is_dense(node):
        label, shape = irregular.describe(node)
        if rows is not None:
            shape = (rows.stop - rows.start, *shape[1:])
        return _as_objects(FieldSpec("special", label, shape), irregular.lower(node, rows), keep)
    if rows is not None:
        node = node[rows]
    if not isinstance(node, Tensor):
        return FieldSpec("array", node.dtype.str, node.shape, 1), [dense.to_bytes(node)]
    if keep and not node.is_cpu and not node.is_meta:
        on_its_way = dense.to_flat_tensor(node).to("cpu", non_blocking=True)
        return _tensor_spec(node.dtype, node.shape, False), [on_its_way]
    stays = direct is not None and node.device == direct
    spec = _tensor_spec(node.dtype, node.shape, stays)
    return spec, [dense.to_flat_tensor(node) if stays else dense.to_bytes(node)]


def _kept(block: Block) -> Block:
    return block if isinstance(block, Tensor) else bytearray(block)


def _check_stateless(subclassed: Any) -> None:
    state = getattr(subclassed, "__dict__", None)
    if (
        state
        and dense.is_dense(subclassed)
        and not isinstance(subclassed, (Parameter, np.memmap, np.matrix))
    ):
        raise has_state(subclassed, f"attributes such as `{next(iter(state))}`")


@lru_cache(maxsize=1024)
def _tensor_spec(dtype: torch.dtype, shape: torch.Size, on_device: bool) -> FieldSpec:
    return FieldSpec("tensor", str(dtype), tuple(shape), 1, on_device)


@lru_cache(maxsize=256)
def _container_spec(name: str) -> FieldSpec:
    return FieldSpec("container", name)


def _as_objects(spec: FieldSpec, value: Any, keep: Keep) -> tuple[FieldSpec, Sequence[Block]]:
    if keep == "disk":
        if spec.encoding == "special":
            raise json_rows.unstorable(f"a {spec.dtype}")
        stored = json_rows.dump(value)
        return FieldSpec("plain", spec.dtype, spec.shape, len(stored)), stored
    buffers, classes = pickled.dump(value, to_cpu=bool(keep))
    return FieldSpec(*spec[:3], len(buffers), False, tuple(sorted(classes))), buffers
