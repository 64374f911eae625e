"""Warns when a second call samples with the seeds of the first, and so gets the same samples."""

import logging
from collections.abc import Callable
from typing import Any

from gatherlib.loading.sources import random_state

_latest_call: object = None

_log = logging.getLogger("gatherlib")


def watched(function: Callable[[Any], Any], data: Any) -> Callable[[Any], Any]:
    """Return `function`. If this call repeats the last, its first batch is checked for draws."""
    global _latest_call
    call = id(getattr(function, "__code__", function)), id(data), random_state.torch_state()
    is_repeat, _latest_call = call == _latest_call, call
    if not is_repeat:
        return function
    outputs: list[Any] = []

    def first_watched(batch: Any) -> Any:
        nonlocal is_repeat
        if not is_repeat:
            return function(batch)
        is_repeat = False
        if random_state.draws(lambda: outputs.append(function(batch))):
            _log.warning(
                "This call of map_batches has the seeds of the one before, so it samples the same "
                "answers. For other ones, call `torch.manual_seed` with another number first."
            )
        return outputs.pop()

    return first_watched
