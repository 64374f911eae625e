"""Waiting for other ranks: say whom, give up in time, and never use a broken group again."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import TypeVar

from gatherlib.errors import RankLostError, name_ranks
from gatherlib.groups.base import Group

T = TypeVar("T")

LOG_EVERY_SECONDS = 60.0
_PROBE_SECONDS = 0.5
_LOOK_EVERY_SECONDS = 1.0
_NOTE_STANDS_SECONDS = 5.0

_log = logging.getLogger("gatherlib")


class Lost(Exception):
    """The transport has noticed that a rank is gone, and may know which."""

    def __init__(self, reason: object, ranks: Iterable[int] = ()) -> None:
        super().__init__(reason)
        self.ranks = list(ranks)


def check_usable(group: Group) -> None:
    if group.state.failure:
        raise RankLostError(f"This group failed earlier, and cannot be used. {group.state.failure}")


def announce_error(group: Group, error: BaseException, task: str = "load a batch") -> None:
    """Tell ranks that come to wait for this one. Its script may be in a barrier by then."""
    if group.size > 1 and not group.state.failure:
        group.state.has_announced = group.state.had_error = True
        group.announce(f"Rank {group.rank} could not {task}, and has not gone on: {error!r:.500}")


def withdraw_error(group: Group) -> None:
    group.state.has_announced = False
    group.announce(None)


def wait(
    group: Group,
    finished: Callable[[], bool],
    awaited: Callable[[], Iterable[int]],
    give_up: Callable[[], None],
    timeout: float | None,
) -> None:
    """Call `finished` until it is true. It blocks only briefly, so that Ctrl-C gets through."""

    def whom() -> str:
        ranks = list(awaited())
        return name_ranks(ranks) if ranks else "the other ranks"

    started = logged = looked = noteless = time.monotonic()
    failure = f"Rank {group.rank} was interrupted while it waited."
    try:
        while not finished():
            now = time.monotonic()
            if timeout is not None and now - started >= timeout:
                failure = (
                    f"Rank {group.rank} timed out after {timeout:g} s waiting for {whom()}. "
                    "Every rank must make this call. If they are only slow, raise `timeout=` or "
                    "GATHERLIB_TIMEOUT."
                )
                raise RankLostError(failure)
            # A rank that had the error too knows that the script goes on after it.
            if now - looked >= _LOOK_EVERY_SECONDS and not group.state.had_error:
                looked, note = now, _announcement(group)
                noteless = noteless if note else now
                if note and now - noteless >= _NOTE_STANDS_SECONDS:
                    failure = note
                    raise RankLostError(failure)
            if now - logged >= LOG_EVERY_SECONDS:
                logged = now
                _log.warning("Rank %d has waited %.0f s for %s.", group.rank, now - started, whom())
    except BaseException as error:
        if isinstance(error, Lost):
            who = (
                f"with {name_ranks(error.ranks)}" if error.ranks else f"while waiting for {whom()}"
            )
            failure = (
                f"Rank {group.rank} lost contact {who}. A rank has ended, is cut off, or missed "
                f"the group's timeout: see its log. ({error})"
            )
        # The operation is still under way, so any later one would be out of step.
        group.state.failure = failure
        give_up()
        if isinstance(error, Lost):
            raise RankLostError(failure) from error.__cause__
        raise


def _announcement(group: Group) -> str | None:
    try:
        return ask_store(group, group.announcement)
    except RuntimeError:  # The store's host has ended. If that matters, the transport says so.
        return None


def ask_store(group: Group, question: Callable[[], T]) -> T | None:
    """Return the answer, or None if it is late. Over a cut link, a store's call never returns."""
    earlier = group.state.store_call
    if earlier and not futures.wait([earlier], _PROBE_SECONDS).done:
        return None
    answer = group.state.store_call = _started(question)
    return answer.result() if futures.wait([answer], _PROBE_SECONDS).done else None


def in_thread(
    group: Group,
    action: Callable[[], T],
    give_up: Callable[[], None],
    timeout: float | None,
    awaited: Callable[[], Iterable[int]] = tuple,
    probe: Callable[[], None] = lambda: None,
) -> T:
    """Return what `action` returns. It may block, so a thread runs it while this one waits.

    `probe` is called now and then, and may raise `Lost`. So does a RuntimeError of `action`.
    """
    outcome = _started(action)

    def finished() -> bool:
        if not futures.wait([outcome], _PROBE_SECONDS).done:
            probe()
            return False
        if isinstance(error := outcome.exception(), RuntimeError):
            raise Lost(error, awaited()) from error
        return True

    wait(group, finished, awaited, give_up, timeout)
    return outcome.result()


def _started(action: Callable[[], T]) -> "futures.Future[T]":
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    # A daemon, unlike the threads of an executor, does not keep the process from ending.
    threading.Thread(target=run, name="gatherlib", daemon=True).start()
    return outcome


@contextmanager
def ending_all_on_failure(group: Group) -> Iterator[None]:
    """For a block in which the other ranks count on this one, and cannot be told of an error."""
    try:
        yield
    except BaseException as error:
        if group.size == 1 or group.state.failure:
            raise
        group.state.failure = f"Rank {group.rank} failed in the middle of a gather: {error!r}"
        group.disconnect()
        if not isinstance(error, Exception):
            raise
        raise RankLostError(group.state.failure) from error
