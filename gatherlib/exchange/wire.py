"""Moves a header and a list of blocks from every rank, in one collective if they are small.

Each rank fills a frame: a prefix, the header, and its host blocks if they are small. All frames
have one size, which the ranks derive from the frames that they saw before; if one does not fit,
all see that, and send again. Larger host blocks follow, straight into their targets.
"""

import struct
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple
from zlib import crc32

from torch import Tensor

from gatherlib import settings
from gatherlib.errors import GatherError
from gatherlib.exchange import device_wire
from gatherlib.groups import Block, Group, waiting

# A mark that is never 0, the bytes that follow on the host and on a device, the header's length and
# checksum, and the length of the blocks in the frame. Then a checksum of all that.
_PREFIX, _CHECKSUM = struct.Struct("<BQQQIQ"), struct.Struct("<I")
_START = _PREFIX.size + _CHECKSUM.size
_MARK = 0x67

_INLINE_BYTES = 256 << 10  # A rank with more than this sends its blocks point to point.
_BUNDLE_BYTES = 2 << 20  # Point to point, smaller blocks travel in bundles of this size.
_MESSAGE_BYTES = 1 << 30  # MPI counts in 32 bits.
_SMALL_BYTES = 64 << 10
_SPARE_BYTES = 2048


class Frame(NamedTuple):
    header: memoryview
    inline: memoryview
    host_bytes: int
    device_bytes: int


class Exchange:
    """One exchange. Creating it shares the `frames`; `deliver` then moves the blocks."""

    def __init__(
        self, group: Group, header: bytes, blocks: Sequence[Block], timeout: float | None
    ) -> None:
        self._group, self._timeout = group, timeout
        self._budget = max(settings.staging_bytes() // group.size, 1)
        self._host, self._device = _host_and_device(blocks)
        inline = self._host if sum(map(len, self._host)) <= min(_INLINE_BYTES, self._budget) else []
        follows = 0 if inline else sum(map(len, self._host)), sum(map(len, self._device))
        self.frames = self._share(encode(header, inline, *follows))

    def deliver(self, targets: Sequence[Sequence[Block]] | None, dst: int | None) -> None:
        """Fill `targets[rank]` with that rank's blocks. Ranks other than `dst` pass None."""
        group, on_host, on_device = self._group, {}, []
        for rank, blocks in enumerate(targets or ()):
            host, device = _host_and_device(blocks)
            if self.frames[rank].inline:
                _scatter(self.frames[rank].inline, host)
            elif self.frames[rank].host_bytes:
                on_host[rank] = host
            on_device.append(device)
        senders = [rank for rank, frame in enumerate(self.frames) if frame.host_bytes]
        unsent = self._host if group.rank in senders else []
        if dst is None and group.prefers_collectives:
            for sender in senders:
                self._broadcast(sender, unsent if sender == group.rank else [], on_host[sender])
        elif len(senders) == 1 and dst is None:
            self._relay(senders[0], unsent, on_host[senders[0]])
        elif senders:
            self._transfer(unsent, on_host, dst)
        if any(sizes := [frame.device_bytes for frame in self.frames]):
            device_wire.deliver(group, self._device, sizes, on_device or None, dst, self._timeout)

    def _share(self, frame: bytearray) -> list[Frame]:
        state = self._group.state
        state.exchanges, state.new_loaders, recent = state.exchanges + 1, 0, state.frame_sizes
        if state.has_announced:
            waiting.withdraw_error(self._group)
        capacity = _usual_frame_size(recent) * 5 // 4 + _SPARE_BYTES
        while True:
            padded = frame[:capacity] if len(frame) > capacity else frame.ljust(capacity, b"\0")
            need, frames = decode(self._group.all_gather(padded, self._timeout), self._group.size)
            if frames:
                # The header of a long pass can be huge, and later calls should not pay for it.
                recent.append(min(need, 2 * _INLINE_BYTES))
                state.had_error = False
                return frames
            capacity = need

    def _transfer(self, mine: list[Any], wanted: dict[int, list[Any]], dst: int | None) -> None:
        """Move one bundle from each sender at a time, which bounds the staging memory."""
        group = self._group
        for target, block in zip(wanted.pop(group.rank, ()), mine, strict=False):
            target[:] = block
        peers = [r for r in (range(group.size) if dst is None else [dst]) if r != group.rank]
        streams = [self._bundled(blocks) for blocks in (mine if peers else [], *wanted.values())]
        for outgoing, *incoming in zip_longest(*streams):
            message = _joined(outgoing) if outgoing else None
            arrivals = [
                (rank, bundle, _landing(bundle))
                for rank, bundle in zip(wanted, incoming, strict=True)
                if bundle
            ]
            group.transfer(
                [] if message is None else [(peer, message) for peer in peers],
                [(rank, landing) for rank, _, landing in arrivals],
                self._timeout,
            )
            for _, bundle, landing in arrivals:
                if len(bundle) > 1:
                    _scatter(landing, bundle)

    def _relay(self, sender: int, mine: list[Any], wanted: list[Any]) -> None:
        """Pass one rank's blocks down a tree. Sent directly, they would cost it `size` copies."""
        group = self._group
        for target, block in zip(wanted, mine, strict=False):
            target[:] = block
        node = (group.rank - sender) % group.size
        parent = ((node - 1) // 2 + sender) % group.size
        children = [
            (c + sender) % group.size for c in (2 * node + 1, 2 * node + 2) if c < group.size
        ]
        for bundle in self._bundled(wanted if group.size > 1 else []):
            message = _landing(bundle) if node else _joined(bundle)
            if node:
                group.transfer([], [(parent, message)], self._timeout)
                if len(bundle) > 1:
                    _scatter(message, bundle)
            group.transfer([(child, message) for child in children], [], self._timeout)

    def _broadcast(self, sender: int, mine: list[Any], wanted: list[Any]) -> None:
        for target, block in zip(wanted, mine, strict=False):
            target[:] = block
        for bundle in _bundles(wanted, settings.staging_bytes(), settings.staging_bytes()):
            message = _joined(bundle)
            self._group.broadcast(message, sender, self._timeout)
            if len(bundle) > 1:
                _scatter(message, bundle)

    def _bundled(self, blocks: list[Any]) -> Iterator[list[Any]]:
        largest = self._budget if self._group.prefers_collectives else _MESSAGE_BYTES
        return _bundles(blocks, min(_BUNDLE_BYTES, self._budget), largest)


def _usual_frame_size(needs: Iterable[int]) -> int:
    """Room for every small frame, and for larger ones if they are a quarter of all."""
    ordered = sorted(needs)
    if ordered[-1] <= _SMALL_BYTES:
        return ordered[-1]
    return max(ordered[len(ordered) * 3 // 4], ordered[max(bisect(ordered, _SMALL_BYTES) - 1, 0)])


def encode(header: bytes, inline: Sequence[Any], *follows: int) -> bytearray:
    """Return one rank's frame."""
    prefix = _PREFIX.pack(_MARK, *follows, len(header), crc32(header), sum(map(len, inline)))
    return bytearray().join([prefix, _CHECKSUM.pack(crc32(prefix)), header, *inline])


def decode(received: Any, ranks: int) -> tuple[int, list[Frame]]:
    """The size that the largest frame needs, and the frames if they all had room."""
    view = memoryview(received)
    capacity = len(view) // ranks
    need, frames = 0, []
    for rank in range(ranks):
        frame = view[rank * capacity : (rank + 1) * capacity]
        prefix = frame[: _PREFIX.size]
        if frame[_PREFIX.size : _START] != _CHECKSUM.pack(crc32(prefix)) or not prefix:
            raise _damaged(rank)
        _, *follows, header_size, checksum, inline_size = _PREFIX.unpack(prefix)
        middle = _START + header_size
        need = max(need, middle + inline_size)
        if need <= capacity:
            if crc32(frame[_START:middle]) != checksum:
                raise _damaged(rank)
            frames.append(Frame(frame[_START:middle], frame[middle:][:inline_size], *follows))
    return need, frames if need <= capacity else []


def _damaged(rank: int) -> GatherError:
    return GatherError(
        f"The message of rank {rank} is damaged. Check that all ranks run one version of "
        "gatherlib, and that no other thread uses this group during a gather."
    )


def _host_and_device(blocks: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    device = [block for block in blocks if type(block) is Tensor]
    return [b for b in blocks if type(b) is not Tensor] if device else list(blocks), device


def _bundles(blocks: Iterable[Any], limit: int, largest: int) -> Iterator[list[Any]]:
    """Group neighbours up to `limit` bytes. Both ends get the same groups from the sizes alone."""
    bundle: list[Any] = []
    size = 0
    for block in blocks:
        length = len(block)
        if size + length > limit and bundle:
            yield bundle
            bundle, size = [], 0
        if length > largest:
            yield from ([memoryview(block)[at : at + largest]] for at in range(0, length, largest))
        elif length:
            bundle.append(block)
            size += length
    if bundle:
        yield bundle


def _joined(bundle: list[Any]) -> Any:
    # torch wraps only writable memory without a warning.
    is_whole = len(bundle) == 1 and not memoryview(bundle[0]).readonly
    return bundle[0] if is_whole else bytearray().join(bundle)


def _landing(bundle: list[Any]) -> Any:
    return bundle[0] if len(bundle) == 1 else bytearray(sum(map(len, bundle)))


def _scatter(source: Any, targets: Sequence[Any]) -> None:
    source, start = memoryview(source), 0
    for target in targets:
        stop = start + len(target)
        target[:] = source[start:stop]
        start = stop
