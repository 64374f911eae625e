"""Lets a rank tell the others to stop, in a loop where none waits for another."""

import time
from collections.abc import Callable
from typing import Any

from gatherlib import settings
from gatherlib.errors import RankLostError
from gatherlib.groups import waiting
from gatherlib.groups.base import Group

_LISTEN_EVERY_SECONDS = 0.1
_SHARDED_SECONDS, _OTHER_SECONDS = 30.0, 1800.0
_PATIENCE_STEPS = 4


class Alarm:
    """Every rank of `group` makes one, with the same new `name`. Without a store, none is heard."""

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._key = group, f"gatherlib/alarm {name}"
        self._store = group.store() if group.size > 1 else None
        self._listened = self._stepped = time.monotonic()
        self._longest_step = 0.0

    def is_heard(self) -> bool:
        """Call it after each step. It asks the store only now and then."""
        now = time.monotonic()
        self._longest_step, self._stepped = max(self._longest_step, now - self._stepped), now
        if now - self._listened < _LISTEN_EVERY_SECONDS:
            return False
        self._listened = now
        return bool(self._ask(lambda store: store.check([self._key])))

    def arrive(self) -> None:
        """Say that this rank has run its last step."""
        self._ask(lambda store: store.add(f"{self._key}/arrived", 1))

    def sound(self, reason: str, is_sharded: bool) -> None:
        """Stop the others, and return when all have arrived.

        With a sharded model they may be in a collective that this rank will never join. If they do
        not come, this closes the group to free them, and all raise RankLostError.
        """
        self.is_heard()
        first = self._ask(lambda store: store.compare_set(self._key, "", reason))
        self.arrive()
        least = _SHARDED_SECONDS if is_sharded else _OTHER_SECONDS
        patience = settings.timeout() or least + _PATIENCE_STEPS * self._longest_step
        deadline, closed = time.monotonic() + patience, f"{self._key}/closed"
        while self._store is not None:
            arrived = self._ask(lambda store: store.add(f"{self._key}/arrived", 0))
            if time.monotonic() > deadline or self._ask(lambda store: store.check([closed])):
                self._ask(lambda store: store.set(closed, ""))
                self._group.state.failure = (
                    f"{first.decode() if first else reason} Not all ranks stopped within "
                    f"{patience:.0f} s, as when a sharded model waits in a collective, so the "
                    "group was closed."
                )
                self._group.disconnect()
                raise RankLostError(self._group.state.failure)
            if arrived == self._group.size:
                return
            time.sleep(_LISTEN_EVERY_SECONDS / 10)

    def _ask(self, question: Callable[[Any], Any]) -> Any:
        if self._store is None:
            return None
        try:
            return waiting.ask_store(self._group, lambda: question(self._store))
        except RuntimeError:  # The store's host has ended. The next gather will say so.
            self._store = None
            return None
