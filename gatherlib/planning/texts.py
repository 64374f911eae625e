"""From rows to texts, and from texts to lengths. No token is kept."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gatherlib.errors import ArgumentError
from gatherlib.planning.files import normal_name
from gatherlib.planning.packing import Length

DEFAULT_COLUMNS = ("messages", "text")  # As in trl, a chat comes first.
_BATCH_CHARACTERS = 1 << 19


class Text(NamedTuple):
    content: str
    is_chat: bool


def load_tokenizer(tokenizer: Any) -> Any:
    if callable(tokenizer):
        return tokenizer
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(tokenizer)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"The tokenizer {tokenizer} cannot be loaded: {error}") from error


def is_blank(row: Mapping[str, Any]) -> bool:
    return all(
        value is None or value != value or (isinstance(value, str) and not value.strip())
        for value in row.values()
    )


def texts_of(
    rows: Iterable[Any], column: str | None, formatter: Callable[[Any], Any] | None, tokenizer: Any
) -> Iterator[Text]:
    key = None
    for number, row in enumerate(rows, 1):
        if formatter:
            try:
                value = formatter(row)
            except Exception as error:
                raise ArgumentError(
                    f"The formatting function failed on row {number}, which has the columns "
                    f"{list(row)}: {error!r}"
                ) from error
        elif isinstance(row, Mapping) and not column and row.get("prompt") and "completion" in row:
            value = None if row["completion"] is None else row["prompt"] + row["completion"]
        elif isinstance(row, Mapping):
            key = key or _find_column(row, column)
            value = row.get(key)
        else:
            value = row
        if isinstance(value, str):
            value = _chat_in(value) if key and normal_name(key) == "messages" else value
        if isinstance(value, str):
            yield Text(value, False)
        elif value and isinstance(value, list) and all(map(_is_turn, value)):
            yield Text(_rendered(value, row, tokenizer, number), True)
        else:
            where = "The formatting function returned" if formatter else f"Column {key!r} holds"
            raise ArgumentError(
                f"{where} {value!r:.80} for row {number}. It must be a text, or a chat: a list of "
                "turns with `role` and `content`."
            )


def lengths_of(texts: Iterable[Text], tokenizer: Any, *, as_old_trl: bool) -> Iterator[Length]:
    """Each text's length with its end-of-text token, as trl would tokenize it.

    trl 0.11 adds the token's id to every text. Today's trl adds its string to a text that does
    not end in it, and leaves a chat to its template.
    """
    count, end = _counter(tokenizer), None if as_old_trl else tokenizer.eos_token
    for batch in _batches(texts):
        contents, is_chat = [text.content for text in batch], batch[0].is_chat and not as_old_trl
        ended = contents
        if end and not is_chat:
            ended = [text if text.endswith(end) else text + end for text in contents]
        extra = 0 if end or is_chat else 1
        for content, tokens in zip(contents, count(ended, not is_chat), strict=True):
            yield Length(len(content), tokens + extra)


def _batches(texts: Iterable[Text]) -> Iterator[list[Text]]:
    batch: list[Text] = []
    characters = 0
    for text in texts:
        if batch and (characters > _BATCH_CHARACTERS or text.is_chat != batch[0].is_chat):
            yield batch
            batch, characters = [], 0
        batch.append(text)
        characters += len(text.content) + 64
    if batch:
        yield batch


def _counter(tokenizer: Any) -> Callable[[list[str], bool], Iterable[int]]:
    if not getattr(tokenizer, "is_fast", False):
        return lambda texts, special: map(
            len, tokenizer(texts, add_special_tokens=special).input_ids
        )
    # Straight to the Rust tokenizer, which then makes neither offsets nor Python lists.
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_truncation()
    backend.no_padding()
    return lambda texts, special: map(len, backend.encode_batch_fast(texts, False, special))


def _find_column(row: Mapping[str, Any], column: str | None) -> str:
    wanted = [column] if column else DEFAULT_COLUMNS
    for name in wanted:
        matches = [name] if name in row else [k for k in row if normal_name(k) == normal_name(name)]
        if len(matches) == 1:
            return matches[0]
    raise ArgumentError(
        f"There is no column {' or '.join(map(repr, wanted))}. The columns are: "
        f"{', '.join(map(repr, row))!s:.500}. Name one with --column, or use --formatter."
    )


def _chat_in(text: str) -> Any:
    """A CSV file holds a chat as JSON."""
    try:
        return json.loads(text)
    except ValueError as error:
        raise ArgumentError(
            f"Column 'messages' holds {text!r:.80}, which is not a chat."
        ) from error


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, Mapping) and "role" in turn


def _rendered(chat: list[Any], row: Any, tokenizer: Any, number: int) -> str:
    if not tokenizer.chat_template:
        raise ArgumentError(
            "The data holds chats, but the tokenizer has no chat template. Use the model's "
            "instruction-tuned tokenizer, or a formatting function."
        )
    tools = row.get("tools") if isinstance(row, Mapping) else None
    try:
        tools = json.loads(tools) if isinstance(tools, str) else tools
        return str(tokenizer.apply_chat_template(chat, tools=tools or None, tokenize=False))
    except Exception as error:  # A template may raise anything.
        raise ArgumentError(f"The chat template failed on row {number}: {error}") from error
