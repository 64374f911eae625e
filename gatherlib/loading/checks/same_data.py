"""Checks that ranks which are dealt one loader's batches do hold the same data."""

from collections.abc import Callable
from typing import Any

from gatherlib.errors import RankMismatchError, by_rank
from gatherlib.exchange import engine
from gatherlib.exchange.headers import SAME_DATA_ADVICE, Call
from gatherlib.groups import Group
from gatherlib.loading.checks import content, parts


def check(
    group: Group,
    where: str,
    describe: Callable[[], str],
    loader: Any,
    by_content: bool,
    advice: str = SAME_DATA_ADVICE,
) -> None:
    """Raise RankMismatchError unless all ranks' descriptions, and their samples, are the same.

    `describe` may draw batches. If it fails on one rank, every rank raises.
    """
    shared = engine.share_result(
        group, Call(where), lambda: (describe(), content.checksums(loader) if by_content else {})
    )
    descriptions, checksums = zip(*shared, strict=True)
    if len(set(descriptions)) > 1:
        raise RankMismatchError(
            f"The ranks have drawn different batches:{by_rank(enumerate(descriptions))}\n"
            f"{parts.advice_for(loader) or advice}"
        )
    if fields := content.differing(checksums):
        random = engine.share_result(group, Call(where), lambda: content.random_fields(loader))
        if fields := fields.difference(*random):
            raise RankMismatchError(
                f"The ranks hold different data of one length: {min(fields)} is not the same at "
                f"the same index. {content.CAUSES} {advice} {content.WAY_OUT}"
            )
