"""Works out the result's layout from the headers, so that every rank comes to the same one."""

from collections.abc import Sequence
from typing import Any

from gatherlib.errors import GatherError, RankMismatchError, by_rank
from gatherlib.exchange.headers import Call, Header, load_layout
from gatherlib.payload.codecs.dense import too_large
from gatherlib.payload.merge import MergePlan, plan_merge
from gatherlib.payload.spec import Layout, agree

_PLANS_KEPT = 256
_plans: dict[Any, MergePlan] = {}


def arrange(
    headers: Sequence[Header], call: Call
) -> tuple[MergePlan, list[tuple[int, int]]] | None:
    """Return the result's plan, and each batch's rank and layout in order. None without a batch.

    Raises RankMismatchError if the batches cannot be joined, and GatherError if they are too large.
    """
    numbers: dict[bytes, int] = {}
    batches = []
    for rank, header in enumerate(headers):
        shared = [numbers.setdefault(layout, len(numbers)) for layout in header.layouts]
        batches += [(place, rank, shared[own]) for place, own in header.batches]
    if not batches:
        return None
    batches.sort()
    uses = [0] * len(numbers)
    for _, _, number in batches:
        uses[number] += 1
    order = [batch[1:] for batch in batches]
    key = (*numbers, *uses, headers[0].call[3], call.layout)
    plan = _plans.get(key)
    if plan is None:
        plan = _plan(list(map(load_layout, numbers)), uses, order, call)
        if len(_plans) == _PLANS_KEPT:
            _plans.clear()
        if len(numbers) <= len(headers):  # That of a whole pass may be large, and is used once.
            _plans[key] = plan
    _check_size(plan, headers, call.dst)
    return plan, order


def _plan(
    layouts: list[Layout], uses: list[int], order: list[tuple[int, int]], call: Call
) -> MergePlan:
    def attribute(texts: list[str]) -> str:
        return by_rank((rank, texts[number]) for rank, number in sorted(set(order)))

    specs = dict(call.layout) or agree(layouts, call.padding, attribute, RankMismatchError)
    return plan_merge(layouts, uses, specs)


def _check_size(plan: MergePlan, headers: Sequence[Header], dst: int | None) -> None:
    # What lands on a device takes none of the host's memory.
    size = max(plan.host_bytes, sum([sum(header.sizes) for header in headers]) - plan.device_bytes)
    limit = min([h.max_bytes for h in headers]) if dst is None else headers[dst].max_bytes
    if size > limit:
        raise GatherError(f"The result is too large: {too_large(size, limit)}")
