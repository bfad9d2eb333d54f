"""The rows that a classifier is asked to label, with all of their columns."""

from pathlib import Path
from typing import Any, NamedTuple

from doran_jax.config import DataConfig
from doran_jax.data.json_rows import with_numbers
from doran_jax.data.row_notes import BadRow, RowNotes
from doran_jax.data.tables import NoHeaderError, Row, read_table
from doran_jax.data.text.columns import Columns
from doran_jax.data.text.records import Record, parse
from doran_jax.errors import UserError, require


class NewRow(NamedTuple):
    where: str
    cells: dict[str, Any]
    """Under their headings as written."""
    record: Record | None
    """None for a bad row."""


def read_new_rows(path: Path, config: DataConfig, stand_in: str, notes: RowNotes) -> list[NewRow]:
    """One for each row, in order, however bad. `stand_in` takes the label's place."""
    mapped, rows = Columns(config.column_names), []

    def parts(present: Any) -> dict[str, str]:
        return mapped.for_other_table(present).parts("label", present)

    def add_bad(where: str, cause: str, cells: dict[str, Any] | None = None) -> None:
        notes.add_bad(where, cause)
        rows.append(NewRow(where, cells or {}, None))

    lacks_text = f"{path} has no column {mapped.mapping.get('text', 'text')!r}. Give --data.columns text=YOURS."
    seen: set[str] = set()
    try:
        for row in read_table(path, lambda names: "text" in parts(names), True, config.encoding, add_bad):
            written = with_numbers(dict(zip(row.headings, row.cells.values(), strict=True)))
            cells = {part: row.cells[column] for part, column in parts(row.cells).items()}
            seen.update(cells)
            try:
                rows.append(NewRow(row.where, written, parse(Row(row.where, cells | {"label": stand_in}), "label")))
            except BadRow as error:
                add_bad(row.where, str(error), written)
    except NoHeaderError:
        raise UserError(lacks_text) from None
    require("text" in seen or not rows, lacks_text)
    for part in ("input", "system"):
        theirs = mapped.mapping.get(part)
        require(part in seen or not theirs or not rows, f"{path} has no column {theirs!r}, which is the {part}.")
    return rows
