"""A counter in the job's store, which a rank can add to without waiting for the others."""

from gatherlib.errors import RankLostError
from gatherlib.groups.base import Group


class SharedCounter:
    """Every rank of `group` makes one, with the same `name`."""

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._store, self._key = group, group.store(), f"gatherlib/{name}"

    def take(self) -> int:
        """Return the next number, from 0. No other rank gets the same one."""
        return self._add_one(self._key) - 1

    def close(self) -> None:
        """The last rank to close the counter removes it from the store."""
        if self._add_one(f"{self._key}/finished") == self._group.size:
            self._store.delete_key(self._key)
            self._store.delete_key(f"{self._key}/finished")

    def _add_one(self, key: str) -> int:
        try:
            return int(self._store.add(key, 1))
        except RuntimeError as error:
            raise RankLostError(
                f"Rank {self._group.rank} cannot reach the job's store, which balance=True needs. "
                f"Has the rank or launcher that hosts it ended? ({error})"
            ) from error
