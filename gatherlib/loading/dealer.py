"""Starts a pass: the ranks agree on random numbers, draw, and check that they drew the same."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from gatherlib import engine
from gatherlib.errors import GatherError
from gatherlib.groups import Group
from gatherlib.headers import SHARDED_ADVICE
from gatherlib.loading import (
    agreeing,
    balancing,
    dealing,
    fingerprint,
    loops,
    randomness,
    samplers,
    skipping,
)
from gatherlib.loading.dealing import Batch, Turn
from gatherlib.loading.indexed import Indexed
from gatherlib.loading.options import Options, Replay
from gatherlib.loading.sharded import in_lockstep
from gatherlib.loading.source import Deal, Loaded, Opened, Source
from gatherlib.loading.steps import Pass
from gatherlib.loading.streamed import Streamed, is_plain


class Dealer:
    """Everything about a prepared loader that stays the same from pass to pass."""

    def __init__(self, loader: Any, group: Group, options: Options) -> None:
        self.loader, self.group, self.options = loader, group, options
        # Counted since the latest exchange, so that one rank's extra loader does no lasting harm.
        group.memory.loaders += 1
        self._name = f"loader {group.memory.exchanges}.{group.memory.loaders}"
        self._splitters = samplers.splitting_samplers(loader, group.size)
        # A DistributedSampler's parts hold padding. Undoing its split is what removes that.
        self.sharded = options.sharded and not self._splitters
        self.shares_data = group.size > 1 and not self.sharded
        self.balances = options.balance and group.size > 1
        if self.balances:
            balancing.check_possible(group, self.sharded)
        self.follows_others = self.sharded and options.even_steps and group.size > 1
        takes_turns = self.shares_data and not self.balances
        self.seat = (group.rank, group.size, options.even_steps) if takes_turns else (0, 1, True)
        self.is_indexed = is_plain(loader) and not samplers.is_stream(loader)
        self._source: Source
        if self.is_indexed and not options.dispatch:
            self._source = Indexed(loader, options.even_batches)
        else:
            self._source = Streamed(
                loader, options.even_batches, group if options.dispatch else None
            )
        self.even_batches = bool(self._source.pad_to or (options.recut and options.recut.pads))
        # The groups whose ranks must draw what this rank draws
        self._sharers = [g for g in (group if self.shares_data else None, group.peers) if g]
        self.lengths: list[int | None] = []
        self._share_lengths()

    def unsplit(self) -> AbstractContextManager[None]:
        return samplers.unsplit(self._splitters)

    def batch_count(self) -> int | None:
        """The batches to be dealt, if the user's loader says."""
        with self.unsplit():
            batches = samplers.length_of(self.loader)
        recut = self.options.recut
        return recut.count(batches) if recut and batches is not None else batches

    def set_epoch(self, epoch: int) -> None:
        if listeners := samplers.epoch_listeners(self.loader):
            # A sampler may shuffle itself now, and not when it is read.
            shared = agreeing.shared_random(self.loader, self._sharers, None)
            with shared.drawing(), self.unsplit():
                for part in listeners:
                    part.set_epoch(epoch)
            self._share_lengths()

    def next_remainder(self) -> int | None:
        if self.sharded or self.balances:
            return None
        scratch = Pass(weakref.ref(self), self.group, "", False, False)
        with self.unsplit():
            return self._source.remainder(Deal(partial(self._deal, scratch, Replay())))

    def start(self, owner: object, replay: Replay | None) -> tuple[Pass, Iterator[Loaded]]:
        group, options = self.group, self.options
        token = self._meet(replay)
        is_even = (options.even_steps or group.size == 1) and not options.balance
        name = f"pass {group.memory.passes}"
        record = Pass(weakref.ref(owner), group, name, self.even_batches, is_even)
        shared = record.shared_random = agreeing.shared_random(self.loader, self._sharers, replay)
        record.random_at_start = shared.states

        @contextmanager
        def drawing() -> Iterator[None]:
            with shared.drawing(), self.unsplit():
                yield

        deal = Deal(
            partial(self._deal, record, replay or Replay()),
            drawing if shared.states else nullcontext,
            balancing.claimer(group, token) if self.balances else iter,
            compared=bool(replay or (self._sharers and not options.dispatch)),
            replayable=replay is not None,
        )
        # The saved run has made this pass's draws already.
        is_resumed = replay is not None and replay.steps > 0
        with randomness.untouched(randomness.sources_in([]) if is_resumed else []):
            turns, furthest = self._open(record, deal)
        if replay and replay.on_start and (on_start := replay.on_start()):
            on_start(record)
        if self.sharded and group.size > 1:
            turns = self._beside_others(turns, record, replay or Replay())
        elif not self.balances:
            record.remainder = dealing.remainder_from(furthest)
            if furthest and furthest.last:
                record.idle_last_round = furthest if furthest.idle else None
                record.in_lockstep |= furthest.round_batches == group.size and not options.balance
        return record, turns

    def _meet(self, replay: Replay | None) -> str:
        """Check that all ranks start the same kind of pass. Returns a token for it."""
        where = (
            f"starting a pass over {self._name} with even_batches={self.even_batches}, "
            f"even_steps={self.options.even_steps}, sharded={self.sharded}, "
            f"balance={self.options.balance} and {self._steps_to_skip(replay)} steps to skip"
        )
        token = engine.share(self.group, where, balancing.new_token() if self.balances else "")[0]
        self.group.memory.passes += 1
        self._share_lengths()
        return token

    def _share_lengths(self) -> None:
        if self.follows_others:
            self.lengths = engine.share(self.group, "counting the shards", self.batch_count())

    def _steps_to_skip(self, replay: Replay | None) -> int:
        return max(self.options.skip_steps, replay.steps if replay else 0)

    def _deal(self, record: Pass, replay: Replay, batches: Iterable[Batch]) -> Iterator[Turn]:
        group = self.group
        if self.options.recut:
            batches = self.options.recut(batches, record)
        if self.sharded and group.size > 1:
            batches = (b._replace(place=b.place * group.size + group.rank) for b in batches)
        record.stored_batches = len(replay.done)
        if replay.done:
            mine = (lambda place: place % group.size == group.rank) if self.sharded else None
            batches = skipping.without_done(batches, replay.done, mine)
        turns = dealing.deal(batches, *self.seat)
        if replay.on_start and not self.sharded:  # A folder notes how long its pass is.
            turns = _counted(turns, self.seat[1], record)
        steps = 0 if self.sharded and group.size > 1 else self._steps_to_skip(replay)
        return skipping.after(turns, steps, replay.order) if steps else turns

    def _open(self, record: Pass, deal: Deal) -> Opened:
        opened: list[Opened] = []

        def draw() -> str:
            earlier = loops.recent()
            opened.append(self._source.open(deal))
            if set(loops.recent()) - set(earlier):
                raise GatherError(
                    "This loader wraps a prepared one, which is dealt already. Loop over the "
                    "wrapper as it is, without preparing it."
                )
            furthest, dataset = opened[0].furthest, getattr(self.loader, "dataset", None)
            drawn = f"fingerprint {furthest.order:08x}" if furthest else "no batch"
            return f"{fingerprint.describe(dataset)}, {drawn}" if self.is_indexed else drawn

        # Through the engine, a failure to draw reaches every rank.
        call, drawn = engine.Call(f"starting {record.name}"), None
        if self.shares_data and not self.options.dispatch:
            drawn = agreeing.check_same(engine.share_result(self.group, call, draw), SHARDED_ADVICE)
        elif deal.replayable and not self.options.dispatch:
            drawn = engine.confirmed(self.group, call.where, draw)
        drawn = drawn or draw()
        if self.group.peers:
            mine = f"data-parallel rank {self.group.rank}, {drawn}"
            advice = "The model-parallel peers of a rank must be given the same data as it."
            agreeing.check_same(engine.share(self.group.peers, "starting a pass", mine), advice)
        return opened[0]

    def _beside_others(
        self, loaded: Iterator[Loaded], record: Pass, replay: Replay
    ) -> Iterator[Loaded]:
        # Each rank has its own batches, so there is no order to compare.
        turns: Iterator[Turn] = (
            turn._replace(batch=turn.batch._replace(content=batch), order=0, round_rows=None)
            for turn, batch in loaded
        )
        if self.follows_others:
            turns = in_lockstep(turns, self.group, record.name)
        for turn in skipping.after(turns, self._steps_to_skip(replay), replay.order):
            yield turn, turn.batch.content


def _counted(turns: Iterable[Turn], ranks: int, record: Pass) -> Iterator[Turn]:
    for turn in turns:
        if turn.last:
            record.batches = record.stored_batches + turn.number * ranks + turn.round_batches
        yield turn
