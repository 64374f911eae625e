"""How many steps make one epoch of a packed data set."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from gatherlib.errors import ArgumentError
from gatherlib.planning import packing as packers
from gatherlib.planning.steps import StepPlan, Tail, check_count, plan_samples


@dataclass(frozen=True)
class DatasetPlan(StepPlan):
    sequences: int
    tokens_kept: int
    tokens_dropped: int
    rows: int
    """What `len(dataset)` says before packing, and what a packed stream reports as its length."""
    steps_per_epoch_by_rows: int
    empty_rows_skipped: int


def plan_dataset(
    dataset: Any,
    tokenizer: Any,
    *,
    seq_length: int,
    packing: str = "none",
    batch_size: int = 1,
    devices: int = 1,
    accumulation_steps: int = 1,
    epochs: int | None = None,
    drop_last: bool = False,
    tail: Tail = "flush",
    split: str = "train",
    name: str | None = None,
    column: str | None = None,
    formatter: Callable[[Any], Any] | None = None,
    num_of_sequences: int = 1024,
    chars_per_token: float = 3.6,
    keep_empty_rows: bool = False,
    progress: bool | None = False,
) -> DatasetPlan:
    """Count the sequences that trl would make, and plan their steps.

    `dataset` is a file, a folder, a hub name, or an iterable of rows or texts. `tokenizer` is a
    name or a tokenizer. The other arguments are the options of `gatherlib plan`.
    """
    options: dict[str, Any] = {"drop_last": drop_last, "epochs": epochs, "tail": tail}
    plan: Callable[[int], StepPlan] = partial(
        plan_samples, steps=accumulation_steps, batch_size=batch_size, ranks=devices, **options
    )
    plan(0)  # A bad number should show before hours of reading.
    _check(seq_length, packing, num_of_sequences, chars_per_token)
    from tqdm.auto import tqdm

    from gatherlib.planning import files, texts

    seen: Counter[str] = Counter()
    # In these files, a blank line is layout. In the others, an empty text was put there.
    kind = files.builder_of(dataset)
    skips_blanks = kind == "csv" or (kind == "text" and not keep_empty_rows)

    def without_blanks(rows: Iterable[Any]) -> Iterator[Any]:
        for row in rows:
            if skips_blanks and texts.is_blank(row):
                seen["blanks"] += 1
            else:
                yield row

    def tallied(lengths: Iterable[packers.Length]) -> Iterator[packers.Length]:
        for length in lengths:
            seen["rows"] += 1
            seen["tokens"] += length.tokens
            yield length

    tokenizer, is_old = texts.load_tokenizer(tokenizer), packing == "constant-length"
    columns = [] if formatter else [column] if column else texts.DEFAULT_COLUMNS
    rows = files.read_rows(dataset, split, name, columns)
    with tqdm(
        rows, unit=" rows", disable=None if progress is None else not progress, leave=False
    ) as bar:
        contents = texts.texts_of(without_blanks(bar), column, formatter, tokenizer)
        lengths = tallied(texts.lengths_of(contents, tokenizer, as_old_trl=is_old))
        buffer = seq_length * chars_per_token * num_of_sequences
        for packed in (
            packers.in_buffers(lengths, seq_length, buffer)
            if is_old
            else packers.in_map_batches(packing, lengths, seq_length)
        ):
            seen.update(packed._asdict())
    if not seen["rows"]:
        raise ArgumentError("The data set has no rows.")
    return DatasetPlan(
        **asdict(plan(seen["sequences"])),
        sequences=seen["sequences"],
        tokens_kept=seen["tokens_kept"],
        tokens_dropped=seen["tokens"] - seen["tokens_kept"],
        rows=seen["rows"],
        steps_per_epoch_by_rows=plan(seen["rows"]).steps_per_epoch,
        empty_rows_skipped=seen["blanks"],
    )


def _check(seq_length: int, packing: str, num_of_sequences: int, chars_per_token: float) -> None:
    check_count("The sequence length", seq_length)
    check_count("The number of sequences in a buffer", num_of_sequences)
    if not chars_per_token > 0:
        raise ArgumentError(f"The characters per token must be above 0, not {chars_per_token}.")
    if packing not in packers.PACKINGS:
        raise ArgumentError(
            f"`packing` must be one of {', '.join(packers.PACKINGS)}, not {packing!r}."
        )
    if not (find_spec("datasets") and find_spec("transformers")):
        raise ArgumentError("Reading a data set needs gatherlib's `plan` extra. Install that.")
