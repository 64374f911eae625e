"""Starts a pass: the ranks agree on random numbers, draw, and check what they drew."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any
from zlib import crc32

from gatherlib.attribution.loops import LOOPS
from gatherlib.errors import ArgumentError
from gatherlib.exchange import engine
from gatherlib.loading.checks import parts, same_data
from gatherlib.loading.drawing import DrawnAhead
from gatherlib.loading.reader import PassReader
from gatherlib.loading.resume import Resume
from gatherlib.loading.sources import fingerprint, random_state, samplers
from gatherlib.loading.sources.random_state import GLOBAL_RNGS, SharedRandom
from gatherlib.loading.strategies.base import Strategy
from gatherlib.passes.record import Pass
from gatherlib.passes.seeds import pass_seed
from gatherlib.passes.turns import Turn


class Starter:
    """Starts each pass of one loader. The ranks compare its `name` and `options`."""

    def __init__(self, strategy: Strategy, name: str, options: str, loader_id: int) -> None:
        self._strategy, self._group, self._source = strategy, strategy.group, strategy.source
        self._name, self._options, self._loader_id = name, options, loader_id
        self._is_indexed = samplers.is_indexed(self._source.loader) and self._source.is_read_by_all
        self._checks_content = self._source.is_checked  # Until that has been done once
        # The groups whose ranks must draw what this rank draws
        shares = strategy.shares_data and self._group.size > 1
        groups = [self._group if shares else None, self._group.peers]
        self._sharers = [group for group in groups if group]

    def start(self, resume: Resume | None, skip: int, alone: bool) -> PassReader:
        """Return the reader of a new pass, without its first `skip` steps.

        Every rank must call, and all raise if their data does not go together. With `alone`, which
        needs a fixed order, it does not communicate, and the pass's first gather makes the checks.
        """
        group, source, done = self._group, self._source, resume or Resume()
        done = replace(done, steps=max(done.steps, skip))
        where = f"starting a pass over {self._name}, with {self._options}, from step {done.steps}"
        own_name = f"the pass begun after call {group.state.exchanges} over {self._name}"
        name = own_name if alone else self._meet(where)
        shared = SharedRandom([], []) if alone else self._share_random(resume)
        at_start = shared.states
        seed = pass_seed(at_start[0] if at_start else random_state.torch_state())
        checks: list[Callable[[], None]] = []

        is_lazy = self._is_lazy(resume)
        is_compared = resume is not None or (bool(self._sharers) and source.is_read_by_all)
        is_compared |= self._checks_content and group.size > 1
        context: Any = (
            partial(self._drawing, shared) if at_start or source.splitters else nullcontext
        )

        def draw(turns: Iterator[Turn]) -> DrawnAhead:
            ahead = DrawnAhead(turns, reading.samples_ahead, context)
            first_draw = self._lazy_first_draw(ahead, name, alone) if is_lazy else ahead.draw
            describe = cache(partial(self._describe, first_draw, ahead))
            if alone:
                checks.append(partial(self._check_same, where, partial(str, describe())))
            else:
                self._check(f"starting {name}", describe, ahead)
            return ahead

        # The saved run has made this pass's draws already.
        with random_state.untouched(random_state.rngs_in([]) if resume and resume.steps else []):
            reading = source.open(is_compared, resume is not None, self._strategy.keeps(done))
            turns, in_lockstep, ahead = self._strategy.deal(name, reading, done, draw)
        record = Pass(
            name,
            self._loader_id,
            group,
            even_batches=source.pads_batches,
            in_lockstep=in_lockstep,
            random_at_start=at_start,
            seed=seed,
            resume=resume,
            stored_batches=len(done.stored),
            last_turn=ahead.last_turn if ahead else None,
            deferred_checks=checks,
            find_last_turn=ahead.draw_to_the_end if ahead and is_lazy else None,
        )
        return PassReader(record, turns, shared, source.loader)

    def set_epoch(self, epoch: int, alone: bool) -> None:
        if listeners := samplers.epoch_listeners(self._source.loader):
            # A sampler may shuffle itself now, and not when it is read.
            with self._drawing(SharedRandom([], []) if alone else self._share_random(None)):
                for part in listeners:
                    part.set_epoch(epoch)
            self._strategy.share_lengths()

    def _is_lazy(self, resume: Resume | None) -> bool:
        """Whether the pass is drawn only as far as is needed."""
        if not self._is_indexed or self._strategy.needs_the_end:
            return False
        # What is done is checked at once. Folders and windows need to know the pass's length.
        is_new = resume and not (resume.steps or resume.asked_by)
        return resume is None or bool(is_new and samplers.is_quick(self._source.loader))

    def _meet(self, where: str) -> str:
        engine.share(self._group, where, None)
        self._group.state.passes += 1
        self._strategy.share_lengths()
        return f"pass {self._group.state.passes}"

    def _share_random(self, resume: Resume | None) -> SharedRandom:
        """The first rank's random numbers, or those that `resume` has."""
        loader = self._source.loader
        # Some draw as the loop runs. One rank too keeps those draws apart from the loop's.
        is_quick = self._is_indexed and samplers.is_quick(loader)
        draws_later = not is_quick and not isinstance(loader, (list, tuple))
        rngs = samplers.generators_of(loader) if self._sharers or resume or draws_later else []
        own = random_state.states_of(rngs)
        own = resume.restore(rngs, own) if resume else own
        where = f"sharing the states of {len(rngs)} generators"
        device = random_state.device_rng() if rngs else None
        states, of_device = engine.from_first(
            self._sharers, where, lambda: (own, device and device.get())
        )
        if resume and device:  # It follows from what is saved.
            with random_state.untouched([device]):
                random_state.seed_device(crc32(states[0]))
                of_device = device.get()
        if resume:  # The loader's own generators go on from the resumed pass.
            random_state.set_states(rngs[GLOBAL_RNGS : len(resume.random)], states[GLOBAL_RNGS:])
        return SharedRandom(rngs, states, of_device)

    @contextmanager
    def _drawing(self, shared: SharedRandom) -> Iterator[None]:
        """In this block, the user's samplers and streams behave as they would in one process."""
        with shared.drawing(), samplers.unsplit(self._source.splitters):
            yield

    def _lazy_first_draw(self, ahead: DrawnAhead, name: str, alone: bool) -> Callable[[], object]:
        """A sampler may be slow, so each rank draws for a moment. All go as far as any did."""
        if alone or samplers.is_quick(self._source.loader):
            return partial(ahead.draw_a_little, is_timed=False)

        def count() -> int:
            _refusing_prepared_loaders(partial(ahead.draw_a_little, is_timed=True))
            return len(ahead.drawn)

        return partial(ahead.catch_up, engine.most(self._sharers, f"starting {name}", count))

    def _describe(self, first_draw: Callable[[], object], ahead: DrawnAhead) -> str:
        _refusing_prepared_loaders(first_draw)
        furthest = ahead.drawn[-1] if ahead.drawn else None
        drawn = f"fingerprint {furthest.pass_fingerprint:08x}" if furthest else "no batch"
        dataset = getattr(self._source.loader, "dataset", None)
        return f"{fingerprint.describe(dataset)}, {drawn}" if self._is_indexed else drawn

    def _check(self, where: str, describe: Callable[[], str], ahead: DrawnAhead) -> None:
        group, loader = self._group, self._source.loader
        if not self._strategy.shares_data:
            engine.confirmed(group, where, describe)  # So that a failure reaches every rank
            if self._checks_content and self._is_indexed:
                parts.check_indices(group, loader, ahead.drawn)
            elif self._checks_content:
                parts.check_streams(group, loader, next(iter(ahead.drawn), None), ahead.draw)
        self._check_same(where, describe)
        describe()  # In a world of one, nothing has drawn yet.

    def _check_same(self, where: str, describe: Callable[[], str]) -> None:
        group, loader = self._group, self._source.loader
        by_content = self._checks_content and self._is_indexed
        if group in self._sharers:
            same_data.check(group, where, describe, loader, by_content)
        if group.peers:
            same_data.check(
                group.peers,
                "starting a pass",
                lambda: f"data rank {group.rank}, {describe()}",
                loader,
                by_content,
                "The model-parallel peers of a rank must be given the same data as it.",
            )
        self._checks_content = False


def _refusing_prepared_loaders(draw: Callable[[], object]) -> None:
    before = LOOPS.moves
    draw()
    if LOOPS.moves != before:
        raise ArgumentError(
            "This loader wraps a prepared one, which is dealt already. Loop over the wrapper as it "
            "is, without preparing it."
        )
