"""Looks inside a loader for the samplers that decide its order, however they are wrapped."""

import copy
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import islice, repeat
from typing import Any

from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

from gatherlib.errors import ArgumentError
from gatherlib.loading.sources import random_state


class Uncopyable(ArgumentError):
    """A sampler holds something like a lock or an open file."""


def parts_of(loader: Any) -> list[Any]:
    """The loader, its samplers and its streams, each before whatever wraps it."""
    seen = {id(loader)}
    # What a map-style data set holds has no say in the order.
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        seen.add(id(loader.dataset))

    def walk(part: Any) -> Iterator[Any]:
        for value in attributes_of(part):
            if id(value) not in seen and _may_decide_order(value):
                seen.add(id(value))
                yield from walk(value)
        yield part

    return list(walk(loader))


def attributes_of(part: Any) -> Iterator[Any]:
    for name, value in getattr(part, "__dict__", {}).items():
        is_list = type(value) in (list, tuple) and value
        if is_list and isinstance(value[0], (Sampler, IterableDataset, DataLoader)):
            yield from value
        elif name != "_iterator":  # A DataLoader's running workers
            yield value


def generators_of(loader: Any) -> list[random_state.Rng]:
    """The global generators, then those that the loader and its parts hold."""
    return random_state.rngs_in(value for part in parts_of(loader) for value in attributes_of(part))


def epoch_listeners(loader: Any) -> list[Any]:
    """The parts that have `set_epoch`. Wrappers come last, so what they pass on prevails."""
    parts: list[Any] = [getattr(loader, "dataset", None), *parts_of(loader)]
    return list({id(part): part for part in parts if hasattr(part, "set_epoch")}.values())


def length_of(value: Any) -> int | None:
    """Loaders and batch samplers have a `__len__` even where they have no length."""
    try:
        # A DataLoader remembers that it was asked, and later warns if its stream is longer.
        return len(copy.copy(value) if type(value) is DataLoader else value)
    except (TypeError, RuntimeError):  # Lightning's CombinedLoader raises the latter.
        return None


def is_stock(loader: Any) -> bool:
    """Whether it iterates as DataLoader does. A subclass may drop, add or reorder batches."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def is_indexed(loader: Any) -> bool:
    return is_stock(loader) and not is_stream(loader)


def is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)


def slot_of(loader: Any) -> str:
    """The attribute of a map-style DataLoader that yields one item for each batch."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def sampler_of(loader: Any) -> Any:
    """Return the sampler that decides the order of a map-style loader, or None for another."""
    return _innermost(getattr(loader, slot_of(loader))) if is_indexed(loader) else None


def has_length(sampler: Any) -> bool:
    """It does not call `__len__`, which in some samplers draws a whole pass to count it."""
    return isinstance(_innermost(sampler), Sized)


def has_fixed_order(loader: Any) -> bool:
    """Whether it is plain that drawing the loader's indices takes no random numbers."""
    sampler = sampler_of(loader)
    is_unshuffled = type(sampler) is DistributedSampler and not sampler.shuffle
    return is_unshuffled or type(sampler) in (SequentialSampler, range, list, tuple)


def is_quick(loader: Any) -> bool:
    """Whether it is plain that the sampler does all its work, and its draws, at its start."""
    batcher = loader.batch_sampler
    is_stock = has_fixed_order(loader) or type(sampler_of(loader)) is RandomSampler
    return is_stock and (batcher is None or type(batcher) in (BatchSampler, list, tuple))


def has_true_length(sampler: Any) -> bool:
    """Whether it is one of torch's own. Other samplers may only estimate their length."""
    sampler = _innermost(sampler)
    return type(sampler) in (range, list, tuple) or type(sampler).__module__.startswith("torch.")


@contextmanager
def rehearsal(loader: Any) -> Iterator[Any]:
    """A copy of a map-style loader's sampler, to draw the next pass from without a trace.

    A sampler may count its passes, or shuffle itself. Raises Uncopyable if it holds an iterator.
    """
    sampler, shared = getattr(loader, slot_of(loader)), {id(loader.dataset): loader.dataset}
    held = (value for part in parts_of(sampler) for value in attributes_of(part))
    # What has no state to copy, such as a lock, is shared. An iterator would be used up.
    shared |= {id(x): x for x in held if not isinstance(x, Iterator) and not _can_be_reduced(x)}
    try:
        double, generator = copy.deepcopy((sampler, loader.generator), shared)
    except TypeError as error:
        raise Uncopyable(
            f"The sampler cannot be copied ({error}), so its batches cannot be seen in advance. "
            "Give the number yourself."
        ) from error
    with random_state.untouched(random_state.rngs_in([])):
        random_state.draw_seed(generator)  # As a DataLoader does, before it reads the sampler
        yield double


def started(iterable: Any) -> Iterator[Any]:
    """Call `iter` once, as a DataLoader does, and return an iterator that is safe to pass around.

    Some samplers and streams are their own iterator, and start again at each `iter`.
    """
    return map(next, repeat(iter(iterable)))


def without_steering(indices: Iterator[Any], dataset: Any) -> Iterator[Any]:
    """Pass `indices` on. Raises ArgumentError if drawing any but the first changes `dataset`."""
    yield from islice(indices, 1)
    owners = [x.__dict__ for x in (dataset, *attributes_of(dataset)) if _has_settings(x)]
    settings = [(owner, name) for owner in owners for name in owner if _is_setting(owner[name])]
    before = [owner.get(name) for owner, name in settings]
    for index in indices:
        for (owner, name), value in zip(settings, before, strict=True):
            if not _is_setting(owner.get(name)) or owner[name] != value:
                raise ArgumentError(
                    f"The sampler changes the data set's `{name}` as it goes. Indices are drawn "
                    "ahead, so batches would be loaded with a later value. Yield that value with "
                    "each index, or pass `check_data=False` if it does not affect the samples."
                )
        yield index
        before = [owner.get(name) for owner, name in settings]  # Loading may change it too.


def parts_that_know_ranks(loader: Any) -> list[Any]:
    """The samplers and streams, other than DistributedSamplers, that say that they are split."""
    return [
        part
        for part in parts_of(loader)
        for attributes in [getattr(part, "__dict__", {})]
        for ways in [attributes.get("num_replicas", attributes.get("world_size"))]
        if "rank" in attributes and isinstance(ways, int) and ways > 1
        if not isinstance(part, DistributedSampler)
    ]


def splitting_samplers(loader: Any, ranks: int) -> list[DistributedSampler[Any]]:
    """The DistributedSamplers that would split the data across the ranks."""
    found = [
        part
        for part in parts_of(loader)
        if isinstance(part, DistributedSampler) and part.num_replicas > 1
    ]
    for sampler in found:
        name = type(sampler).__name__
        if sampler.num_replicas != ranks:
            raise ArgumentError(
                f"The loader's {name} splits the data {sampler.num_replicas} ways, but the group "
                f"has {ranks} ranks. Remove the sampler: `prepare` does the splitting."
            )
        is_subclass = type(sampler).__iter__ is not DistributedSampler.__iter__
        if is_subclass and abs(sampler.num_samples * ranks - _population(sampler)) >= ranks:
            raise ArgumentError(
                f"The loader's {name} does more than split the data, so its padding cannot be "
                "told from its samples. Build it with `num_replicas=1, rank=0`: `prepare` does "
                "the splitting."
            )
    return found


@contextmanager
def unsplit(samplers: list[DistributedSampler[Any]]) -> Iterator[None]:
    """For the block, make the samplers yield what they would in a world of one.

    They are changed in place, since a wrapper of any kind may hold them.
    """
    saved = [(s.num_replicas, s.rank, s.num_samples, s.total_size) for s in samplers]
    for s in samplers:
        s.num_replicas, s.rank, s.num_samples, s.total_size = 1, 0, _population(s), _population(s)
    try:
        yield
    finally:
        for s, settings in zip(samplers, saved, strict=True):
            s.num_replicas, s.rank, s.num_samples, s.total_size = settings


def _population(sampler: DistributedSampler[Any]) -> int:
    assert isinstance(sampler.dataset, Sized)
    return len(sampler.dataset)


def _innermost(sampler: Any) -> Any:
    return sampler.sampler if type(sampler) is BatchSampler else sampler


def _can_be_reduced(value: Any) -> bool:
    if isinstance(value, (type, Sized)) or callable(value):
        return True
    try:
        return bool(value.__reduce_ex__(4))
    except TypeError:
        return False


def _has_settings(value: Any) -> bool:
    return type(getattr(value, "__dict__", None)) is dict


def _is_setting(value: Any) -> bool:
    if type(value) in (tuple, list):
        return len(value) <= 8 and all(map(_is_setting, value))
    return type(value) in (bool, int, float, str) and value == value  # Not NaN


def _may_decide_order(value: Any) -> bool:
    return (
        isinstance(value, Iterable)
        and hasattr(value, "__dict__")
        and not isinstance(value, (Tensor, type))
    )
