"""What a model is asked to answer: a text, a conversation, or a row of any table that training reads."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from doran_jax.config import DataConfig
from doran_jax.data.row_notes import BadRow, RowNotes
from doran_jax.data.tables import FORMATS, NoHeaderError, Row, is_blank, read_table, table_format
from doran_jax.data.text import messages
from doran_jax.data.text.columns import SHAPES, Columns
from doran_jax.data.text.messages import Message
from doran_jax.data.text.records import UNANSWERED, Record, parse
from doran_jax.errors import UserError, require
from doran_jax.files import read_lines

Prompt = str | Sequence[Message] | Record


def as_record(prompt: Prompt, system: str | None, where: str) -> Record:
    """A conversation that ends with a reply is answered up to that reply."""
    try:
        if isinstance(prompt, str):
            require(prompt.strip(), f"{where} is empty.")
            prompt = _record(Row(where, {"prompt": prompt}), "prompt")
        elif not isinstance(prompt, Record):
            prompt = _record(Row(where, {"messages": list(prompt)}), "messages")
    except BadRow as error:
        raise UserError(f"{where}: {error}") from None
    if not system:
        return prompt
    require(prompt.messages[0]["role"] != "system", f"{prompt.where} has a system message. Leave out --system.")
    return prompt.with_messages([{"role": "system", "content": system}, *prompt.messages])


def read_prompts(path: Path, config: DataConfig) -> list[Record]:
    """A table's rows, with or without their answers, or else a text file's lines."""
    if table_format(path) not in FORMATS:
        return [as_record(line, None, where) for where, line in read_lines(path, strip=False)]
    mapped, notes, records = Columns(config.column_names), RowNotes(), []
    advice = "Rows need prompt, instruction, messages or text. --data.columns maps others, as in prompt=Question."
    try:
        for row in read_table(path, lambda names: bool(_shape(mapped, names)), False, config.encoding, notes.add_bad):
            if not (shape := _shape(mapped, row.cells)):
                raise UserError(f"{row.where} has the columns {list(row.headings)}. {advice}")
            parts = mapped.for_other_table(row.cells).parts(shape, row.cells)
            try:
                records.append(_record(Row(row.where, {part: row.cells[name] for part, name in parts.items()}), shape))
            except BadRow as error:
                notes.add_bad(row.where, str(error))
    except NoHeaderError as error:
        raise UserError(f"{error} {advice}") from None
    require(not notes.bad, "\n".join(notes.errors().values()))
    return records


def _shape(mapped: Columns, names: Collection[str]) -> str | None:
    """As in training if the answers are there, and otherwise by the column that asks. A text is a label's prompt."""
    columns = mapped.for_other_table(names)
    asking = [shape for shape in SHAPES if shape != "pair" and columns.find(SHAPES[shape].needed[0], names)]
    by_question = max(asking, key=lambda shape: SHAPES[shape].needed[0] in columns.mapping, default=None)
    shape = columns.shape(names)
    return by_question if shape in (None, "text") else shape


def _record(row: Row, shape: str) -> Record:
    cells: dict[str, Any] = dict(row.cells)
    if shape == "messages":
        turns = [turn.message for turn in messages.read_turns(cells["messages"], "messages")]
        is_answered = bool(turns) and turns[-1]["role"] == "assistant"
        cells["messages"] = turns if is_answered else [*turns, {"role": "assistant", "content": UNANSWERED}]
    elif is_blank(cells.get(answer := SHAPES[shape].needed[1])):
        cells[answer] = UNANSWERED
    return parse(Row(row.where, cells), shape)
