"""Reads the rows of tables as records, and accounts for the columns that are left over."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doran_jax.data.row_notes import BadRow, RowNotes
from doran_jax.data.tables import NoHeaderError, Row, is_blank, read_table
from doran_jax.data.text.columns import HINT, SHAPES, Columns
from doran_jax.data.text.records import Record, parse
from doran_jax.errors import UserError, require

MOST_LABELS = 2000


def read_records(path: Path, columns: Mapping[str, str] | None = None) -> Iterator[Record]:
    """One file's rows. `columns` maps our names to the file's."""
    reader = Reader(Columns(columns or {}), RowNotes())
    yield from reader.read([path])
    reader.notes.require_no_bad_rows()


@dataclass(frozen=True)
class Reader:
    """Bad rows are passed over, and left in `notes` for the caller to report."""

    columns: Columns
    notes: RowNotes
    encoding: str | None = None
    columns_may_differ: bool = False
    """The mapping was made for other data, so a file that has our own names needs none."""

    def read(self, paths: Sequence[Path]) -> Iterator[Record]:
        """The files are the shards of one table."""
        rows = (row for path in paths for row in self._rows(path))
        first = next(rows, None)
        if first is None:
            self.notes.require_no_bad_rows()
            raise UserError(f"{paths[0]} has no rows.")
        yield from _Table(self._columns_for(list(first.cells)), first, self.notes).records(rows)

    def _columns_for(self, present: list[str]) -> Columns:
        return self.columns.for_other_table(present) if self.columns_may_differ else self.columns

    def _rows(self, path: Path) -> Iterator[Row]:
        def is_header(names: list[str]) -> bool:
            return self._columns_for(names).shape(names) is not None

        try:
            yield from read_table(path, is_header, encoding=self.encoding, on_bad_row=self.notes.add_bad)
        except NoHeaderError as error:
            mapped = " ".join(f"{ours}={theirs}" for ours, theirs in self.columns.mapping.items())
            raise UserError(f"{error} {HINT}" + f" It is now {mapped}." * bool(mapped)) from None


class _Table:
    """One pass over rows that all have the shape of the first."""

    def __init__(self, columns: Columns, first: Row, notes: RowNotes) -> None:
        self.columns, self.first, self.notes = columns, first, notes
        self.layouts: dict[tuple[str, ...], tuple[str | None, dict[str, str]]] = {}
        self.unused_values: dict[str, set[str]] = collections.defaultdict(set)
        self.shape = columns.shape(first.cells) or ""
        parts = [*SHAPES[self.shape].needed, *SHAPES[self.shape].optional] if self.shape else []
        self._require_matches(list(first.cells), but=parts)
        require(self.shape, f"{first.where} has the columns {list(first.headings)}. {HINT}")
        for ours, theirs in columns.mapping.items():
            require(
                ours in parts or not theirs, f"--data.columns {ours}={theirs}: rows of {self._needs} have no {ours}."
            )

    def records(self, rest: Iterator[Row]) -> Iterator[Record]:
        count = 0
        for rows in ([self.first], rest):
            for row in rows:
                count += 1
                try:
                    if record := self._record(row):
                        yield record
                except BadRow as error:
                    self.notes.add_bad(row.where, str(error))
        self._require_matches(list({name: None for names in self.layouts for name in names}))
        for column, values in self.unused_values.items():
            require(
                not 1 < len(values) <= min(count // 2, MOST_LABELS),
                f"{self.first.where.rpartition(', ')[0]}: the column {column!r} may be a label. To classify by it, "
                f"give --data.columns label={column}. To model the text alone, give --data.columns label=.",
            )

    @property
    def _needs(self) -> str:
        return " and ".join(SHAPES[self.shape].needed)

    def _require_matches(self, present: list[str], but: Sequence[str] = ()) -> None:
        for ours, theirs in self.columns.unmatched(present).items():
            message = (
                f"--data.columns {ours}={theirs}: {self.first.where} has the columns {present}, and no {theirs!r}."
            )
            require(ours in but, message)

    def _record(self, row: Row) -> Record | None:
        names = tuple(row.cells)
        if names not in self.layouts:
            self.layouts[names] = self.columns.shape(names), self.columns.parts(self.shape, names)
        shape, parts = self.layouts[names]
        if shape not in (None, "text", self.shape):
            needs = " and ".join(SHAPES[str(shape)].needed)
            raise BadRow(f"it has {needs}, but the first row has only {self._needs}. Keep one shape to a file.")
        cells = {part: row.cells[column] for part, column in parts.items()}
        desirable = str(cells.get("desirable")).lower()
        used = [column for part, column in parts.items() if part != "desirable" or desirable in ("true", "false")]
        for heading, (name, value) in zip(row.headings, row.cells.items(), strict=True):
            if name not in used and not is_blank(value):
                self._note_unused(heading, value)
        if desirable == "false" and str(cells.get("completion")).strip().lower() != "false":
            self.notes.add(row.where, f"{parts['desirable']} is false, so the row is left out")
            return None
        return parse(Row(row.where, cells), self.shape, self.notes)

    def _note_unused(self, heading: str, value: Any) -> None:
        self.notes.unused_columns[heading] = None
        may_be_label = self.shape == "text" and "label" not in self.columns.mapping and isinstance(value, str | int)
        if may_be_label and len(self.unused_values[heading]) <= MOST_LABELS:
            self.unused_values[heading].add(str(value)[:100])
