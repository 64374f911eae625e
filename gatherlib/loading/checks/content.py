"""Checksums of a few samples of a map-style data set, which tell it from another of its length."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, TypeAlias

import torch
from torch.utils.data import BatchSampler, DataLoader

from gatherlib.loading.sources import fingerprint, samplers, seeding
from gatherlib.loading.sources.copying import clone_loader
from gatherlib.payload.containers import Container
from gatherlib.payload.tree import flatten, show

Checksums: TypeAlias = dict[str, list[int | None]]
"""For each field, a checksum for each sample. Folders store them, so they must not change."""

CAUSES = (
    "Likely causes are `list(set(...))`, an unsorted `os.listdir` or `glob`, and a shuffle or "
    "split without a seed."
)
WAY_OUT = "If the data is as you intend, pass `check_data=False`."

_SAMPLES = 8
_REPEATS = 16
_PLAIN_ITEMS = 20_000
_SEED = 0x6A7


def checksums(loader: DataLoader[Any]) -> Checksums:
    """Load a few samples that are spread over the data set. A list of texts is compared whole."""
    dataset: Any = loader.dataset
    if type(dataset) in (list, tuple, range):
        items = dataset[:: -(-len(dataset) // _PLAIN_ITEMS) or 1]
        if {int, float, str}.issuperset(map(type, items)):
            return {"sample": [fingerprint.of_value(repr(list(items)))]}
    return _load(loader, _keys(dataset))


def random_fields(loader: DataLoader[Any]) -> set[str]:
    """Return the fields that differ from themselves, as with an augmentation's own generator."""
    keys = _keys(loader.dataset)
    loaded = _load(loader, keys * _REPEATS)
    return {name for name, marks in loaded.items() if marks != marks[: len(keys)] * _REPEATS}


def differing(all_checksums: Iterable[Checksums]) -> set[str]:
    """Return the fields that are not the same in all."""
    first, *others = all_checksums
    return {
        name for other in others for name in first | other if first.get(name) != other.get(name)
    }


def _keys(dataset: Any) -> list[Any]:
    size = len(dataset) if isinstance(dataset, Sized) else 0
    places = sorted({(size - 1) * number // (_SAMPLES - 1) for number in range(_SAMPLES) if size})
    keys: Any = sorted(dataset, key=repr) if isinstance(dataset, Mapping) else range(size)
    return [keys[place] for place in places]


def _load(loader: DataLoader[Any], keys: list[Any]) -> Checksums:
    """With workers, one of them loads: a file opened here would be shared by their forks."""
    collates, workers = loader.batch_sampler is not None, min(loader.num_workers, 1)
    indices = (
        [[key] for key in keys] if collates or isinstance(loader.sampler, BatchSampler) else keys
    )
    probe = clone_loader(
        loader,
        **{
            samplers.slot_of(loader): [
                seeding.SeededIndex(_SEED, x) if workers else x for x in indices
            ]
        },
        collate_fn=_of_only_sample if collates else _of_sample,
        num_workers=workers,
        persistent_workers=False,
        pin_memory=False,
        generator=torch.Generator(),
    )
    loaded = iter(probe) if keys else iter(())
    samples = [_next(loaded) for _ in keys]
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: [sample.get(name) for sample in samples] for name in names}


def _next(loaded: Iterator[Any]) -> Any:
    try:
        with seeding.seeded(_SEED):
            return next(loaded)
    except Exception:
        # The sampler may never ask for this key. If it does, the pass itself raises the error.
        return {}


def _of_only_sample(samples: Any) -> dict[str, int]:
    return _of_sample(samples[0] if type(samples) is list and len(samples) == 1 else samples)


def _of_sample(sample: Any) -> dict[str, int]:
    # A long list is one field, such as token ids.
    tree = flatten(
        sample, lambda value, _: isinstance(value, (list, tuple)) and len(value) > _SAMPLES
    )
    return {
        show(path, "sample"): fingerprint.of_value(field)
        for path, field in tree.items()
        if type(field) is not Container
    }
