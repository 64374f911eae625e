"""Lets the ranks meet in the job's store, before they have any other way to talk."""

import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed

from gatherlib.groups import waiting
from gatherlib.groups.base import Group

dist: Any = torch.distributed  # Its stubs leave out the stores.

_LONGEST_PAUSE_SECONDS = 0.05


class Meeting:
    """Every rank of `group` makes one. Its `store` is a part of `store` that nothing has used.

    A store outlives a restart, and Gloo would dial the addresses that dead ranks left in it:
    https://github.com/pytorch/pytorch/issues/135712
    """

    def __init__(self, group: Group, store: Any, timeout: float | None) -> None:
        self._group, self._rounds = group, 0
        self.store = dist.PrefixStore(self._agree_on_a_name(store, timeout), store)

    def share(self, text: str, timeout: float | None) -> list[str]:
        """Return every rank's `text`."""
        keys = [f"{self._rounds}/{rank}" for rank in range(self._group.size)]
        self.store.set(keys[self._group.rank], text)
        self.wait_for_all(timeout)
        return [value.decode() for value in self.store.multi_get(keys)]

    def wait_for_all(self, timeout: float | None) -> None:
        store, size = self.store, self._group.size
        self._rounds += 1
        keys = f"rounds/{self._group.rank}", "arrivals"
        waiting.in_thread(self._group, lambda: [store.add(x, 1) for x in keys], _nothing, timeout)
        self._wait(
            lambda: store.add("arrivals", 0) >= self._rounds * size,
            lambda: (rank for rank in range(size) if store.add(f"rounds/{rank}", 0) < self._rounds),
            timeout,
        )

    def _agree_on_a_name(self, store: Any, timeout: float | None) -> str:
        lobby, name, rank = (
            dist.PrefixStore("gatherlib/lobby", store),
            uuid.uuid4().hex,
            self._group.rank,
        )
        if rank:
            lobby.set(f"asks/{rank}", name)
            self._wait(lambda: lobby.check([f"answer/{name}"]), lambda: [0], timeout)
            agreed: str = lobby.get(f"answer/{name}").decode()
            lobby.set(f"{agreed}/{rank}", "")
            return agreed
        awaited = list(range(1, self._group.size))

        def answer() -> bool:
            # A question may be from an earlier attempt. Answer again until its rank confirms.
            awaited[:] = [peer for peer in awaited if not lobby.check([f"{name}/{peer}"])]
            for peer in awaited:
                if lobby.check([f"asks/{peer}"]):
                    lobby.set(f"answer/{lobby.get(f'asks/{peer}').decode()}", name)
            return not awaited

        self._wait(answer, lambda: awaited, timeout)
        return name

    def _wait(
        self,
        is_done: Callable[[], bool],
        awaited: Callable[[], Iterable[int]],
        timeout: float | None,
    ) -> None:
        started = time.monotonic()

        def finished() -> bool:
            try:
                if waiting.ask_store(self._group, is_done):
                    return True
            except RuntimeError as error:
                raise waiting.Lost(error) from error
            time.sleep(min((time.monotonic() - started) / 4, _LONGEST_PAUSE_SECONDS))
            return False

        def awaited_if_known() -> list[int]:
            try:
                return waiting.ask_store(self._group, lambda: list(awaited())) or []
            except RuntimeError:  # The store's host has ended.
                return []

        waiting.wait(self._group, finished, awaited_if_known, _nothing, timeout)


def _nothing() -> None:
    """A wait in the store leaves nothing to call off."""
