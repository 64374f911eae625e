"""The batch size to tell DeepSpeed, for loaders that may have none."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from gatherlib.errors import ArgumentError
from gatherlib.exchange import engine
from gatherlib.groups import as_group
from gatherlib.loading.sources import samplers

KEY = "train_micro_batch_size_per_gpu"
_BATCHES_SEEN = 1000


def micro_batch_size(loader: Any) -> int:
    """The loader's batch size, or else the largest of its first 1,000 batches on any rank.

    Every rank must call it. DeepSpeed uses the number to check its configuration and to report
    throughput: it does not change the batches or the gradients.
    """
    call = engine.Call("choosing the micro batch size")
    return max(engine.share_result(as_group(None), call, lambda: _own_size(loader)))


def _own_size(loader: Any) -> int:
    sampler = getattr(loader, samplers.slot_of(loader))
    if isinstance(size := getattr(sampler, "batch_size", None), int):
        return size
    if loader.batch_sampler is None or isinstance(sampler, Iterator):
        raise ArgumentError(
            f'{KEY} is "auto", but the loader has neither a batch size nor a batch sampler that '
            "can be read twice. Set it to a number in the DeepSpeed configuration."
        )
    with samplers.rehearsal(loader) as copy:
        return max((len(list(batch)) for batch in islice(copy, _BATCHES_SEEN)), default=1)
