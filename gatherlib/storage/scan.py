"""Before a run: what do the ranks' folders hold, and is it of this evaluation?

The ranks may see one folder, or one on each host. Nothing here changes a folder.
"""

import logging
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from gatherlib.errors import GatherError
from gatherlib.exchange import engine
from gatherlib.groups import Group
from gatherlib.loading.checks import content
from gatherlib.storage import batch_files, metadata
from gatherlib.storage.batch_files import Entry
from gatherlib.storage.metadata import Manifest

_log = logging.getLogger("gatherlib")


class Stored(NamedTuple):
    entries: list[Entry]
    """The batches that this rank answers for."""
    done: dict[int, int]
    """The fingerprint of each batch that any rank has, by its place."""
    damaged: list[Path]


def find_run(
    group: Group, folder: Path, key: str | None, loader: str
) -> tuple[Manifest | None, list[Path]]:
    """The stored run, if there is one, and this rank's share of its batch files."""

    names: list[str] = []

    def look() -> tuple[Manifest | None, str]:
        if metadata.is_locked(folder):
            raise metadata.in_use(folder)
        names.extend(file.name for file in batch_files.files_in(folder))
        manifest = metadata.read_manifest(folder) if names else None
        if manifest:
            _check(manifest, folder, key, loader)
            names[:] = [name for name in names if manifest.owns(folder / name)]
        return manifest, sha256(" ".join(names).encode()).hexdigest()

    call = engine.Call(f"opening a folder with resume={key!r}")
    views = engine.share_result(group, call, look)
    runs = {manifest.run: manifest for manifest, _ in views if manifest}
    if len(runs) > 1:
        raise GatherError(f"The hosts hold different runs in {folder}. Use a new folder.")
    # Ranks that see the same files share them out.
    alike = [rank for rank, (_, listing) in enumerate(views) if listing == views[group.rank][1]]
    mine = names[alike.index(group.rank) :: len(alike)]
    return next(iter(runs.values()), None), [folder / name for name in mine]


def read_stored(group: Group, files: list[Path]) -> Stored:
    entries: list[Entry] = []
    damaged = []

    def verify() -> dict[int, int]:
        for file in files:
            try:
                entries.extend(batch_files.entries_of(file))
            except batch_files.Damaged:
                _log.warning("%s is damaged. Its batches will be computed again.", file)
                damaged.append(file)
        return {entry.place: entry.label.fingerprint for entry in entries}

    held = engine.share_result(group, engine.Call("reading a folder"), verify)
    # A host that missed a run may hold a batch that was then computed again elsewhere.
    taken = {place for earlier in held[: group.rank] for place in earlier}
    mine = {entry.place: entry for entry in entries if entry.place not in taken}
    done = {place: mark for marks in reversed(held) for place, mark in marks.items()}
    return Stored(list(mine.values()), done, damaged)


def check_samples(
    group: Group, folder: Path, stored: Manifest | None, loader: Any, sharded: bool
) -> content.Checksums:
    """Return the checksums to store. Raises GatherError if the stored run had other samples."""
    owner = f" of rank {group.rank}" if sharded else ""

    def compare() -> content.Checksums:
        if group.rank and not sharded:  # The start of the pass compares it with the first rank.
            return {}
        now = {name + owner: marks for name, marks in content.checksums(loader).items()}
        earlier = (stored and stored.samples) or now
        earlier = {name: marks for name, marks in earlier.items() if name.endswith(owner)}
        if fields := content.differing([earlier, now]):
            fields -= {name + owner for name in content.random_fields(loader)}
        if fields:
            raise GatherError(
                f"{folder} holds results of other data: {min(fields)} is not the same at the same "
                f"index. {content.CAUSES} Use the same data, or another folder. {content.WAY_OUT}"
            )
        return earlier

    shared = engine.share_result(group, engine.Call("comparing a folder's samples"), compare)
    return {name: marks for of_rank in shared for name, marks in of_rank.items()}


def _check(manifest: Manifest, folder: Path, key: str | None, loader: str) -> None:
    if manifest.key is None:
        raise GatherError(
            f"{folder} holds results of a run that had no `resume=`, so it is not known what they "
            "are of. Delete the folder, or use another."
        )
    if manifest.key != key:
        ours = "no `resume=`" if key is None else f"resume={key!r}"
        raise GatherError(
            f"{folder} holds results with the key {manifest.key!r}, and this run has {ours}. So "
            f"that old predictions do not pass for new ones, pass resume={manifest.key!r} to go on "
            "with them, or use another folder."
        )
    if manifest.loader != loader:
        raise GatherError(
            f"{folder} holds results of other batches: for {manifest.loader}, and this is "
            f"{loader}. Use the same loader, or another folder."
        )
