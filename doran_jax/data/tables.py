"""The one reader of JSON, JSON Lines, CSV and Parquet tables."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from doran_jax.data.json_rows import json_rows
from doran_jax.errors import UserError, require

DELIMITERS = ",;\t"
HEADER_SEARCH_LINES = 20
MAX_CELL_CHARACTERS = 10_000_000


class Row(NamedTuple):
    where: str
    """The file and line, for messages."""
    cells: dict[str, Any]
    """By normalised column name."""


def column_name(name: str) -> str:
    return name.strip().casefold()


def read_table(
    path: Path, is_header: Callable[[list[str]], bool], keep_blank: bool = False, encoding: str | None = None
) -> Iterator[Row]:
    """In a CSV file, the header is the first line that `is_header` accepts.

    `keep_blank` keeps rows whose cells are all empty, such as `""` or `,,`. An empty line is never a row.
    """
    rows = _rows(path, is_header, encoding)
    return (row for row in rows if keep_blank or not all(map(_is_blank, row.cells.values())))


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _rows(path: Path, is_header: Callable[[list[str]], bool], encoding: str | None) -> Iterator[Row]:
    require(path.is_file(), f"{path} does not exist.")
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet_rows(path)
        return
    known = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
    require(suffix in known, f"{path}: expected a {', '.join(known)} or .parquet file.")
    try:
        with path.open(encoding=encoding or "utf-8-sig", newline="") as file:
            if suffix.endswith("sv"):
                yield from _csv_rows(path, file, is_header)
            else:
                yield from (_row(where, cells.items()) for where, cells in json_rows(path, file))
    except UnicodeDecodeError as error:
        raise EncodingError(f"{path} is not {encoding or 'UTF-8'} text ({error.reason}). Save it as UTF-8.") from None


def is_semicolon_separated(path: Path, is_header: Callable[[list[str]], bool], encoding: str | None = None) -> bool:
    if not path.suffix.lower().endswith("sv"):
        return False
    with path.open(encoding=encoding or "utf-8-sig", newline="") as file:
        return _find_header(path, list(itertools.islice(file, HEADER_SEARCH_LINES)), is_header)[1] == ";"


def _row(where: str, cells: Iterable[tuple[str, Any]]) -> Row:
    named = [(column_name(name), value) for name, value in cells if name.strip()]
    row = Row(where, dict(named))
    require(len(row.cells) == len(named), f"{where}: two columns have the same name.")
    return row


def _csv_rows(path: Path, file: TextIO, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    top = list(itertools.islice(file, HEADER_SEARCH_LINES))
    if not any(line.strip() for line in top):
        return
    skipped, delimiter = _find_header(path, top, is_header)
    spaced = all(line.count(delimiter) == line.count(f"{delimiter} ") for line in top[skipped:])  # As typed by hand.
    reader = csv.reader(itertools.chain(top[skipped:], file), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    where = f"{path}, line {skipped + 1}"
    try:
        header = [""] * _has_row_names(top[skipped:], delimiter) + next(reader)
        named = max(index + 1 for index, name in enumerate(header) if name.strip())
        while (where := f"{path}, line {skipped + reader.line_num + 1}") and (cells := next(reader, None)) is not None:
            if not any(cell.strip() for cell in cells):
                if len(cells) >= named:
                    yield _row(where, ((name, "") for name in header))
            else:
                require(
                    len(cells) >= named and not any(cell.strip() for cell in cells[len(header) :]),
                    f"{where}: {len(cells)} cells under {len(header)} headings. "
                    f"A cell that holds {delimiter!r} or a line break needs double quotes.",
                )
                yield _row(where, zip(header, (cell.replace("\r\n", "\n") for cell in cells), strict=False))
    except csv.Error as error:
        raise UserError(f"{where}: {error}. Check its quotes.") from None


def _has_row_names(lines: list[str], delimiter: str) -> bool:
    """R's write.table starts each row with its quoted name, under no heading."""
    lines = [line for line in lines if line.strip()]
    header, *rows = csv.reader(lines, delimiter=delimiter)
    one_more = all(len(cells) == len(header) + 1 for cells in rows) and any(cells[-1] for cells in rows)
    return one_more and all(line.startswith('"') for line in lines)


def _find_header(path: Path, lines: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    for index, line in enumerate(lines):
        splits = {d: [column_name(cell) for cell in next(csv.reader([line], delimiter=d), [])] for d in DELIMITERS}
        if accepted := [delimiter for delimiter, names in splits.items() if is_header(names)]:
            return index, max(accepted, key=lambda delimiter: len(splits[delimiter]))
    first = next(line.strip() for line in lines if line.strip())
    raise NoHeaderError(f"{path}: no line at the top names the columns needed. The first is {first[:100]!r}.")


class NoHeaderError(UserError):
    """Lets the caller add which columns it wanted."""


class EncodingError(UserError):
    """Lets the caller add the flag that names an encoding."""


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=4096)
        for number, cells in enumerate(itertools.chain.from_iterable(b.to_pylist() for b in batches), start=1):
            yield _row(f"{path}, row {number}", cells.items())
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None
