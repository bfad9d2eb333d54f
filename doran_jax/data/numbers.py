"""A table's columns as numbers or categories, whichever decimal mark the file was saved with."""

import csv
import functools
import itertools
import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from doran_jax.data.tables import NoHeaderError, Row, read_table
from doran_jax.errors import UserError, require

MOST_CELLS = 20_000_000
ROWS_AT_ONCE = 1024
MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "."])
"""In a column of numbers, in any case."""
LABEL_NAME = r"^(.*[\W_])?id$|^(idx|index|row|rowid|rownames|no\.?|#|unnamed: \d+)$"
"""Whole numbers under such a heading name things, and measure nothing."""
_GRAMMARS = {
    mark: rf"^[-+]?((\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+| ?%)?$"
    for mark, group in ((".", ", '"), (",", ". '"))
}
"""By decimal mark. The other mark, a space or an apostrophe may set off thousands."""


@dataclass(frozen=True)
class Table:
    cells: dict[str, pa.ChunkedArray]
    """Each column's text, by its normalised name."""
    headings: dict[str, str]
    """The names as they were written."""
    places: pa.ChunkedArray
    """Each row's file and line."""
    delimiter: str | None
    """None in JSON and Parquet."""

    def is_numeric(self, name: str) -> bool:
        """Whether most of a column's distinct cells are numbers. The others are then mistakes, not categories."""
        cells = pc.unique(_tidy(self.cells[name])).drop_null()
        return 2 * (_matches(cells, _GRAMMARS["."]) | _matches(cells, _GRAMMARS[","])).sum() >= len(cells)

    def is_label(self, name: str) -> bool:
        return bool(_matches([name], LABEL_NAME).all() and _matches(self.cells[name], r"^\s*\d*\s*$").all())

    def columns(self, names: Sequence[str], categories: Collection[str], decimal: str | None) -> dict[str, np.ndarray]:
        """Text for the `categories`, and floats for the rest, with NaN where one is missing."""
        mark = self.decimal_mark([name for name in names if name not in categories], decimal)
        return {name: self._text(name) if name in categories else self._numbers(name, mark) for name in names}

    def decimal_mark(self, names: Sequence[str], stated: str | None) -> str:
        """Most cells can be read only one way, and they decide for those like 1,234 that can be read both ways."""
        if stated:
            return stated
        witnesses: dict[str, str] = {}
        for name in names:
            cells = _tidy(self.cells[name])
            as_point, as_comma = (_matches(cells, _GRAMMARS[mark]) for mark in ".,")
            has_point = _matches(cells, r"\.")
            if self.delimiter is None:  # The formats themselves write a point.
                as_comma &= ~(as_point & has_point)
            doubtful = as_point & as_comma & (_matches(cells, ",") | has_point & (self.delimiter != ","))
            for kind, mask in {".": as_point & ~as_comma, ",": as_comma & ~as_point, "?": doubtful}.items():
                if mask.any():
                    witnesses.setdefault(kind, self._cell(name, mask))
        if "." in witnesses and "," in witnesses:
            raise UserError(f"Decimal points and commas are mixed. {witnesses['.']}; {witnesses[',']}.")
        if witnesses.keys() == {"?"}:
            raise UserError(
                f"{witnesses['?']}, and nothing shows if that marks decimals or thousands. "
                "Name the decimal mark with --decimal . or --decimal ,"
            )
        return "," if "," in witnesses else "."

    def blank_rows(self) -> np.ndarray:
        return np.asarray(np.all([_matches(cells, r"^\s*$") for cells in self.cells.values()], axis=0))

    def write_csv(self, file: TextIO, name: str, values: np.ndarray, mark: str) -> None:
        """The table as it was read, with one more column. NaN is an empty cell."""
        while name in self.cells:
            name += "_new"
        writer = csv.writer(file, delimiter=self.delimiter or ",", lineterminator="\n")
        writer.writerow([*self.headings.values(), name])
        for start in range(0, len(values), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            added = ["" if math.isnan(value) else repr(value).replace(".", mark) for value in values[rows].tolist()]
            writer.writerows(zip(*(cells[rows].to_pylist() for cells in self.cells.values()), added, strict=True))

    def _text(self, name: str) -> np.ndarray:
        return pc.utf8_trim_whitespace(self.cells[name]).to_numpy().astype(np.dtypes.StringDType())

    def _numbers(self, name: str, mark: str) -> np.ndarray:
        cells = _tidy(self.cells[name])
        wrong = ~_matches(cells, _GRAMMARS[mark]) & cells.is_valid().to_numpy()
        require(
            not wrong.any(),
            f"{self._cell(name, wrong)}, which is not a number. Correct it, or empty it if it is missing. "
            "In `kan fit`, --categories reads an input as text.",
        )
        plain = pc.replace_substring(pc.replace_substring_regex(cells, rf"[^-\deE{mark}]", ""), mark, ".")
        values = plain.cast(pa.float64()).to_numpy() / np.where(_matches(cells, "%"), 100, 1)
        require(not np.isinf(values).any(), f"{self._cell(name, np.isinf(values))}, which is too large.")
        return values

    def _cell(self, name: str, mask: np.ndarray) -> str:
        row = int(mask.argmax())
        return f"{self.places[row]}: {name} is {self.cells[name][row].as_py()[:40]!r}"


def read_cells(path: Path, required: Sequence[str], encoding: str | None = None, keep_blank: bool = False) -> Table:
    """Every column of a table that has the `required` ones. A key that a JSON row lacks is an empty cell."""

    def is_header(header: list[str]) -> bool:
        return set(required) <= set(header) and (keep_blank or len(header) > 1)

    try:
        rows = read_table(path, is_header, keep_blank, encoding, encoding_flag="--encoding")
        first = next(rows, None)
        if first is None:
            raise UserError(f"{path} has no rows.")
        _require_size(path, _rows_in_file(path, MOST_CELLS // max(len(first.cells), 1)) * len(first.cells))
        table = _gather(path, itertools.chain([first], rows), first.delimiter)
    except NoHeaderError as error:
        raise UserError(f"{error} It must have {', '.join(required)}{'' if keep_blank else ' and others'}.") from None
    absent = [name for name in required if name not in table.cells]
    require(not absent, f"{path} has no column {', '.join(absent)}. It has {', '.join(table.cells)}.")
    return table


def _gather(path: Path, rows: Iterator[Row], delimiter: str | None) -> Table:
    """Arrow holds text in a tenth of the memory that Python's strings take."""
    headings: dict[str, str] = {}
    parts, places, count = [], [], 0
    while batch := list(itertools.islice(rows, ROWS_AT_ONCE)):
        for row in batch:
            if not row.cells.keys() <= headings.keys():
                headings |= dict(zip(row.cells, row.headings, strict=True))
        count += len(batch)
        _require_size(path, count * len(headings))
        parts.append(pa.table({name: [_as_text(row.cells.get(name)) for row in batch] for name in headings}))
        places.append([row.where.encode(errors="backslashreplace") for row in batch])
    whole = pa.concat_tables(parts, promote_options="default")
    cells = {name: whole[name].fill_null("") for name in headings}
    return Table(cells, headings, pa.chunked_array(places, pa.string()), delimiter)


def _rows_in_file(path: Path, enough: int) -> int:
    """Without parsing, and no further than `enough`. It is 0 for the formats in which a line is not a row."""
    if path.suffix.lower() == ".parquet":
        return int(pyarrow.parquet.read_metadata(path).num_rows)
    line_breaks = 0
    if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson"):
        with path.open("rb") as file:
            for block in iter(functools.partial(file.read, 2**20), b""):
                line_breaks += block.count(b"\n")
                if line_breaks > enough + 1:
                    break
    return max(line_breaks - 1, 0)


def _require_size(path: Path, cells: int) -> None:
    require(cells <= MOST_CELLS, f"{path} is over the limit of {MOST_CELLS:,} cells. Use fewer lines or columns.")


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _tidy(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """With plain signs and spaces, and null where a number is missing."""
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    for space in "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}":
        cells = pc.replace_substring(cells, space, " ")
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), MISSING), None, cells)


def _matches(cells: Any, pattern: str) -> np.ndarray:
    return np.array(pc.match_substring_regex(cells, pattern).fill_null(False))
