"""The four shapes of a text row, read into one."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doran_jax.config import Template
from doran_jax.data.tables import MAX_CELL_CHARACTERS, NoHeaderError, Row, column_name, read_table
from doran_jax.errors import UserError, require

SHAPES = {
    "messages": {"messages"},
    "instruction": {"instruction", "output"},
    "prompt": {"prompt", "completion"},
    "text": {"text"},
}
TEMPLATES: dict[str, Template] = {"messages": "chat", "instruction": "alpaca", "prompt": "plain", "text": "plain"}
HINT = "Rows need instruction and output, prompt and completion, messages, or text; --data.columns maps other names."


@dataclass(frozen=True, slots=True)
class Record:
    where: str
    shape: str
    response: str
    """For a conversation, the last assistant turn. For a `text` row, all of it."""
    prompt: str = ""
    input: str = ""
    history: tuple[dict[str, Any], ...] = ()
    """The messages before the response."""
    answer: str = ""
    """The right choice of a multiple-choice row."""


def read_records(path: Path, columns: Mapping[str, str] | None = None) -> Iterator[Record]:
    """`columns` maps our names to the file's."""
    renames = {column_name(theirs): ours for ours, theirs in (columns or {}).items()}

    def renamed(cells: dict[str, Any]) -> dict[str, Any]:
        mapped = {renames[name]: value for name, value in cells.items() if name in renames}
        return {name: value for name, value in cells.items() if name not in renames} | mapped

    def shape_of(cells: dict[str, Any]) -> str | None:
        """Columns that the user mapped outrank ones that merely have our names."""
        fitting = [shape for shape, needed in SHAPES.items() if needed <= set(cells)]
        return max(fitting, key=lambda shape: len(SHAPES[shape] & set(renames.values())), default=None)

    shape = None
    try:
        for where, cells, *_ in read_table(path, lambda names: shape_of(renamed(dict.fromkeys(names))) is not None):
            row = Row(where, renamed(cells))
            shape = shape or shape_of(row.cells)
            if shape is None:
                raise UserError(f"{where} has the columns {list(cells)}. {HINT}")
            yield parse(row, shape)
    except NoHeaderError as error:
        raise UserError(f"{error} {HINT}") from None
    require(shape, f"{path} has no rows.")


def parse(row: Row, shape: str) -> Record:
    def text(column: str, needed: bool = True) -> str:
        value = _text(row.cells.get(column), f"{row.where}: {column}")
        require(value.strip() or not needed, f"{row.where}: {column} is missing or empty.")
        return value

    if shape == "messages":
        return _conversation(row)
    if shape == "instruction":
        prompt, extra, answer = text("instruction"), text("input", False), row.cells.get("answer")
        return Record(row.where, shape, text("output"), prompt, extra, answer=answer if isinstance(answer, str) else "")
    if shape == "prompt":
        return Record(row.where, shape, text("completion"), text("prompt"))
    return Record(row.where, shape, text("text"))


def _text(value: Any, what: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    require(isinstance(value, str), f"{what} must be text, not a {type(value).__name__}.")
    require(len(value) <= MAX_CELL_CHARACTERS, f"{what} is over the limit of {MAX_CELL_CHARACTERS:,} characters.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{what} holds half of a surrogate pair, which is not a character.") from None
    return value


def _content(value: Any, what: str) -> str:
    """A string, or a list of parts as chat APIs log it."""
    if not isinstance(value, list):
        return _text(value, what)
    all_text = all(isinstance(part, dict) and part.get("type") == "text" for part in value)
    require(all_text, f"{what} has a part that is not text.")
    return "".join(_text(part.get("text"), what) for part in value)


def _conversation(row: Row) -> Record:
    turns = row.cells.get("messages")
    if isinstance(turns, str):  # A spreadsheet cell holds the list as JSON.
        try:
            turns = json.loads(turns)
        except (ValueError, RecursionError):
            raise UserError(f"{row.where}: messages is not valid JSON.") from None
    if not (isinstance(turns, list) and all(isinstance(turn, dict) and turn.get("role") for turn in turns)):
        raise UserError(f"{row.where}: messages must be a list of objects with a role and a content.")
    messages = []
    for number, turn in enumerate(turns, start=1):
        what = f"{row.where}: message {number}"
        role, content = _text(turn["role"], what).strip().lower(), _content(turn.get("content"), what)
        require(role in ("system", "user", "assistant", "tool"), f"{what} has the unknown role {role!r}.")
        for key in ("tool_calls", "function_call", "reasoning_content", "thinking"):
            require(not turn.get(key), f"{what} has {key}, which is not implemented. Move it into the content.")
        require(
            turn.get("weight") in (None, 1, "1", "1.0"), f"{what} has a weight, but every reply is trained on alike."
        )
        may_be_empty = role in ("system", "tool") and "content" in turn
        require(content.strip() or may_be_empty, f"{what}: content is missing or empty.")
        messages.append({"role": role, "content": content})
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    require(replies and replies[-1] > 0, f"{row.where}: the conversation has no assistant reply.")
    return Record(row.where, "messages", messages[replies[-1]]["content"], history=tuple(messages[: replies[-1]]))
