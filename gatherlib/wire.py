"""Moves a header and a list of buffers from every rank, in one collective if they are small.

Each rank fills a frame: two lengths, the header, and the buffers if they are small. All frames
have one size, which the ranks derive from the frames that they saw before; if one does not fit,
all see that, and send again. Large buffers follow point to point, straight into their targets.
"""

import struct
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from weakref import WeakKeyDictionary

from gatherlib.groups import Buffer, Group

_LENGTHS = struct.Struct("<QQ")  # of the header, and of the buffers in the frame

_INLINE_BYTES = 256 << 10  # A rank with more than this sends its buffers point to point.
_BUNDLE_BYTES = 2 << 20  # Point to point, smaller buffers travel in bundles of this size.
_STAGING_BYTES = 64 << 20  # Both limits shrink in large groups, to stay within this in all.
_SPARE_BYTES = 2048
_CALLS_REMEMBERED = 32

_recent_needs: WeakKeyDictionary[Group, deque[int]] = WeakKeyDictionary()


class Exchange:
    """One exchange. Creating it shares the `headers`; `deliver` then moves the buffers."""

    def __init__(
        self, group: Group, header: bytes, buffers: Sequence[Buffer], timeout: float | None
    ) -> None:
        self._group, self._buffers, self._timeout = group, buffers, timeout
        size = sum(map(len, buffers))
        inline = size <= min(_INLINE_BYTES, _STAGING_BYTES // group.size)
        lengths = _LENGTHS.pack(len(header), size if inline else 0)
        frame = bytearray().join([lengths, header, *(buffers if inline else ())])
        self.headers, self._inline = zip(*_share_frames(group, frame, timeout), strict=True)

    def deliver(self, targets: Sequence[Sequence[Buffer]] | None, dst: int | None) -> None:
        """Fill `targets[rank]` with that rank's buffers. Ranks other than `dst` pass None."""
        group = self._group
        incoming: dict[int, Sequence[Buffer]] = {}
        for rank, wanted in enumerate(targets or ()):
            if self._inline[rank]:
                _scatter(self._inline[rank], wanted)
            elif rank != group.rank:
                incoming[rank] = wanted
            else:
                for target, buffer in zip(wanted, self._buffers, strict=True):
                    memoryview(target)[:] = buffer
        receivers = [] if self._inline[group.rank] else range(group.size) if dst is None else [dst]
        peers = [rank for rank in receivers if rank != group.rank]
        if peers or incoming:
            self._transfer(peers, incoming)

    def _transfer(self, peers: list[int], incoming: dict[int, Sequence[Buffer]]) -> None:
        """Move one bundle from each sender at a time, which bounds the staging memory."""
        limit = min(_BUNDLE_BYTES, _STAGING_BYTES // self._group.size)
        outgoing = _bundles(self._buffers if peers else (), limit)
        expected = [_bundles(wanted, limit) for wanted in incoming.values()]
        for mine, *theirs in zip_longest(outgoing, *expected):
            message = _message(mine) if mine else None
            arrivals = [
                (rank, bundle, bundle[0] if len(bundle) == 1 else bytearray(sum(map(len, bundle))))
                for rank, bundle in zip(incoming, theirs, strict=True)
                if bundle
            ]
            self._group.transfer(
                [(peer, message) for peer in peers] if message else [],
                [(rank, landing) for rank, _, landing in arrivals],
                self._timeout,
            )
            for _, bundle, landing in arrivals:
                if len(bundle) > 1:
                    _scatter(memoryview(landing), bundle)


def _share_frames(
    group: Group, frame: bytearray, timeout: float | None
) -> list[tuple[memoryview, memoryview]]:
    """Return each rank's header and inline bytes."""
    needs = _recent_needs.get(group)
    if needs is None:
        needs = _recent_needs[group] = deque([0], maxlen=_CALLS_REMEMBERED)
    capacity = max(needs) * 5 // 4 + _SPARE_BYTES
    while True:
        frames = memoryview(group.all_gather(frame[:capacity].ljust(capacity, b"\0"), timeout))
        starts = range(0, len(frames), capacity)
        lengths = [_LENGTHS.unpack_from(frames, start) for start in starts]
        need = _LENGTHS.size + max(map(sum, lengths))
        if need <= capacity:
            break
        capacity = need
    # The header of a long pass can be huge. Later calls should not pay for it.
    needs.append(min(need, 2 * _INLINE_BYTES))
    contents = []
    for start, (header, inline) in zip(starts, lengths, strict=True):
        middle = start + _LENGTHS.size + header
        contents.append((frames[middle - header : middle], frames[middle : middle + inline]))
    return contents


def _bundles(buffers: Sequence[Buffer], limit: int) -> Iterator[list[Buffer]]:
    """Group neighbours up to `limit` bytes. Both ends get the same groups from the sizes alone."""
    bundle: list[Buffer] = []
    size = 0
    for buffer in filter(len, buffers):
        if bundle and size + len(buffer) > limit:
            yield bundle
            bundle, size = [], 0
        bundle.append(buffer)
        size += len(buffer)
    if bundle:
        yield bundle


def _message(bundle: list[Buffer]) -> Buffer:
    # torch wraps only writable memory without a warning.
    whole = len(bundle) == 1 and not memoryview(bundle[0]).readonly
    return bundle[0] if whole else bytearray().join(bundle)


def _scatter(source: memoryview, targets: Sequence[Buffer]) -> None:
    start = 0
    for target in targets:
        stop = start + len(target)
        memoryview(target)[:] = source[start:stop]
        start = stop
