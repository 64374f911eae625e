"""What `Collector`, `Sums` and `Mean` share: each takes one pass, and then one closing call."""

from collections.abc import Callable
from typing import Any, TypeVar

from gatherlib.attribution.adds import AddTracker
from gatherlib.attribution.loops import LOOPS
from gatherlib.errors import ArgumentError, RankMismatchError, by_rank
from gatherlib.exchange import engine, peers
from gatherlib.exchange.headers import SAME_DATA_ADVICE, Call
from gatherlib.loading.loader import checked_loader
from gatherlib.passes.record import Pass
from gatherlib.passes.step import Step
from gatherlib.payload.summary import Summary

T = TypeVar("T")


class Accumulator:
    takes_each_batch_once = True

    def __init__(
        self, loader: Any, name: str | None, folder: Any = None, resume: Any = None
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise ArgumentError(f"`name` must be a string, not {name!r:.80}.")
        if folder is None and resume is not None:
            raise ArgumentError("`resume=` needs `folder=`, the place to resume from.")
        self._loader = checked_loader(loader)
        self._group, self._summary = self._loader.group, Summary()
        self._adds = AddTracker(
            type(self).__name__,
            name,
            self._loader.log,
            folder is not None,
            self.takes_each_batch_once,
        )

    def _note_added(self, data: Any, step: Step) -> None:
        self._adds.enter(step)
        if self._group.peers:
            self._summary.add(data)

    def _closing_call(self, method: str, partial: bool, **options: Any) -> Call:
        """Return the call that every rank must make, after the checks that come before it."""
        record = self._adds.record()
        LOOPS.note_used(record)
        if record.deferred_checks or partial:
            self._group.wait_for_all(options.get("timeout"))
        record.run_deferred_checks()
        where = f"{method}({'partial=True' * partial}) of {self._adds.title()}"
        is_whole = record.is_complete and not partial
        call = Call(where, record.fingerprint if is_whole else 0, may_wait_long=True, **options)
        if partial and self._group.size > 1:
            self._compare_beginnings(record, Call(where, timeout=call.timeout))
        return call

    def _checked(self, call: Call, partial: bool, make: Callable[[], T]) -> Callable[[], T]:
        """Return `make`, changed to fail unless this rank's part is whole and is its peers' too."""

        def make_if_complete() -> T:
            self._adds.check_complete(partial)
            return make()

        return peers.checked(self._group, call, make_if_complete, lambda: self._summary)

    def _compare_beginnings(self, record: Pass, call: Call) -> None:
        """Ranks may have left a stream at different steps. Compare it as far as each has read."""
        marks = record.fingerprints
        stops = sorted(set(engine.share_result(self._group, call, lambda: len(marks))) - {0})
        if stops:
            own = [marks[stop - 1] for stop in stops if stop <= len(marks)]
            shared = engine.share_result(self._group, call, lambda: own)
            longest = max(shared, key=len)
            if any(theirs != longest[: len(theirs)] for theirs in shared):
                found = by_rank((rank, f"fingerprints {x}") for rank, x in enumerate(shared))
                raise RankMismatchError(
                    f"The ranks have drawn different batches:{found}\n{SAME_DATA_ADVICE}"
                )
