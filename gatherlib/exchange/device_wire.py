"""Moves blocks that are on a device. It only queues work there, and the host does not wait.

Every rank knows all sizes from the frames, so most gathers are one padded all-gather. That uses the
rings that DDP has already, where a send to each peer would allocate buffers for each pair:
https://github.com/NVIDIA/nccl/issues/1685
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gatherlib import settings
from gatherlib.groups import Group
from gatherlib.groups.device_link import DeviceLink

_WASTE_FACTOR = 4
_WASTE_BYTES = 16 << 20


def staging_bytes(sizes: Sequence[int]) -> int:
    """Return about the most device memory that `deliver` takes beside the result."""
    return min(max(sizes) * (len(sizes) + 1), settings.staging_bytes())


def deliver(
    group: Group,
    own: list[Tensor],
    sizes: Sequence[int],
    targets: Sequence[list[Tensor]] | None,
    dst: int | None,
    timeout: float | None,
) -> None:
    """Fill `targets[rank]` with that rank's blocks. Ranks other than `dst` pass None."""
    if group.size == 1:
        for target, block in zip(targets[0] if targets else (), own, strict=True):
            target.copy_(block)
        return
    link = group.device_link(timeout)
    if dst is not None:
        _send_to(link, group.rank, dst, own, sizes, targets)
        return
    assert targets is not None
    if len(own) == 1 and (whole := _as_one_tensor(targets)) is not None:
        link.gather_tensors(whole, own[0])  # Straight into the result
        return
    # If a few ranks have far more than the others, they broadcast the rest.
    common = max(sizes)
    if common * len(sizes) > _WASTE_FACTOR * sum(sizes) + _WASTE_BYTES:
        common = sorted(sizes)[len(sizes) * (_WASTE_FACTOR - 1) // _WASTE_FACTOR - 1]
    for start, stop in _spans(0, common, settings.staging_bytes() // (len(sizes) + 1)):
        landing = torch.empty(len(sizes) * (stop - start), dtype=torch.uint8, device=link.device)
        link.gather_tensors(landing, _joined(own, start, stop, link.device))
        _scatter(landing, [_cut(blocks, start, stop) for blocks in targets], stop - start)
    for sender, size in enumerate(sizes):
        for start, stop in _spans(common, size, settings.staging_bytes()):
            message = _joined(own if sender == group.rank else [], start, stop, link.device)
            link.broadcast_tensor(message, sender)
            _scatter(message, [_cut(targets[sender], start, stop)], stop - start)


def _send_to(
    link: DeviceLink,
    rank: int,
    dst: int,
    own: list[Tensor],
    sizes: Sequence[int],
    targets: Sequence[list[Tensor]] | None,
) -> None:
    for start, stop in _spans(0, max(sizes), settings.staging_bytes() // len(sizes)):
        ends = {peer: min(stop, size) for peer, size in enumerate(sizes) if size > start}
        if targets is None:
            if rank in ends:
                link.transfer_tensors([(dst, _joined(own, start, ends[rank], link.device))], [])
            continue
        parts = {x: _joined(own if x == rank else [], start, ends[x], link.device) for x in ends}
        link.transfer_tensors([], [(peer, part) for peer, part in parts.items() if peer != rank])
        for peer, part in parts.items():
            _scatter(part, [_cut(targets[peer], start, stop)], len(part))


def _as_one_tensor(targets: Sequence[list[Tensor]]) -> Tensor | None:
    """The memory that all targets make up, if each rank has one, of one size, in rank order."""
    if any(len(blocks) != 1 for blocks in targets):
        return None
    first, size = targets[0][0], len(targets[0][0])
    for rank, (block,) in enumerate(targets):
        is_next = block.storage_offset() == first.storage_offset() + rank * size
        if len(block) != size or not is_next or block.data_ptr() != first.data_ptr() + rank * size:
            return None
    return first.as_strided((size * len(targets),), (1,))


def _spans(start: int, stop: int, length: int) -> Iterator[tuple[int, int]]:
    length = max(length, 1)
    return ((at, min(at + length, stop)) for at in range(start, stop, length))


def _cut(blocks: list[Tensor], start: int, stop: int) -> list[Tensor]:
    """The views that hold bytes `start` to `stop` of the blocks, laid end to end."""
    views, offset = [], 0
    for block in blocks:
        low, high = max(start - offset, 0), min(stop - offset, len(block))
        if low < high:
            views.append(block if high - low == len(block) else block[low:high])
        offset += len(block)
    return views


def _joined(blocks: list[Tensor], start: int, stop: int, device: torch.device) -> Tensor:
    """Those bytes as one tensor, padded to their full length."""
    views = _cut(blocks, start, stop)
    if missing := stop - start - sum(map(len, views)):
        views.append(torch.empty(missing, dtype=torch.uint8, device=device))
    return views[0] if len(views) == 1 else torch.cat(views)


def _scatter(source: Tensor, rows: list[list[Tensor]], row_bytes: int) -> None:
    """Copy each `row_bytes` of `source` to the views of that row, in one call for all."""
    gaps = [row_bytes - sum(map(len, views)) for views in rows]
    scrap = source.new_empty(max(gaps))
    outputs = [
        x
        for views, gap in zip(rows, gaps, strict=True)
        for x in (*views, *[scrap[:gap]] * bool(gap))
    ]
    torch.split_with_sizes_copy(source, list(map(len, outputs)), out=outputs)
