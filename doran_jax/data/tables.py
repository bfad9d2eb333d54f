"""The one reader of JSON, JSON Lines, CSV, Parquet and plain text tables."""

import csv
import functools
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import fsspec

from doran_jax.data.json_rows import json_rows
from doran_jax.errors import UserError, require

FORMATS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
DELIMITERS = ",;\t"
HEADER_SEARCH_LINES = 20
MAX_CELL_CHARACTERS = 10_000_000

HeaderTest = Callable[[list[str]], bool]
BadRowHandler = Callable[[str, str], None]
"""Takes a row's place and its fault."""


class Row(NamedTuple):
    where: str
    """The file and line, for messages."""
    cells: dict[str, Any]
    """By normalised column name."""
    headings: tuple[str, ...] = ()
    """The column names as they were written, in the order of `cells`."""
    delimiter: str | None = None
    """Of a CSV file."""


class NoHeaderError(UserError):
    """Lets the caller add which columns it wanted."""


@functools.lru_cache(maxsize=4096)
def column_name(name: str) -> str:
    return name.strip('\N{BYTE ORDER MARK}"').strip().casefold()


def table_format(path: Path) -> str:
    """The suffix, under that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _refuse(where: str, cause: str) -> None:
    raise UserError(f"{where}: {cause}")


def read_table(
    path: Path,
    is_header: HeaderTest,
    keep_blank: bool = False,
    encoding: str | None = None,
    on_bad_row: BadRowHandler = _refuse,
    encoding_flag: str = "--data.encoding",
) -> Iterator[Row]:
    """In a CSV file, the header is the first line that `is_header` accepts. A .txt file's lines are a `text` column.

    `keep_blank` keeps rows whose cells are all empty, such as `""` or `,,`. An empty line is never a row.
    """
    try:
        for row in _rows(path, is_header, encoding, on_bad_row):
            if keep_blank or not all(map(is_blank, row.cells.values())):
                yield row
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding or 'UTF-8'} text ({getattr(error, 'reason', error)}). Save it as UTF-8, or give "
            f"{encoding_flag}, such as cp1252 or utf-16."
        ) from None


def _rows(path: Path, is_header: HeaderTest, encoding: str | None, on_bad_row: BadRowHandler) -> Iterator[Row]:
    require(path.is_file(), f"{path} does not exist.")
    suffix = table_format(path)
    known = [known for known in FORMATS if known != ".txt" or is_header(["text"])]
    require(suffix in known, f"{path}: expected one of {' '.join(known)}.")
    if suffix == ".parquet":
        yield from _parquet_rows(path)
        return
    compression = COMPRESSIONS.get(path.suffix.lower())
    try:
        with fsspec.filesystem("file").open(
            path, "rt", compression=compression, encoding=encoding or "utf-8-sig", newline=""
        ) as file:
            if suffix == ".txt":
                yield from _text_rows(path, file)
            elif suffix.endswith("sv"):
                yield from _csv_rows(path, file, is_header, on_bad_row)
            else:
                yield from _json_rows(path, file, is_header, on_bad_row)
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _row(where: str, cells: Iterable[tuple[str, Any]], delimiter: str | None = None) -> Row:
    named = [(name, value) for name, value in cells if name.strip()]
    by_name = {column_name(name): value for name, value in named}
    require(len(by_name) == len(named), f"{where}: two columns have the same name.")
    return Row(where, by_name, tuple(name for name, _ in named), delimiter)


def _text_rows(path: Path, file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(file, start=1):
        if line.strip():
            yield _row(f"{path}, line {number}", [("text", line.rstrip("\r\n"))])


def _json_rows(path: Path, file: TextIO, is_header: HeaderTest, on_bad_row: BadRowHandler) -> Iterator[Row]:
    """The rows may be wrapped in one object, as in `{"data": [...]}`."""
    objects = json_rows(path, file, on_bad_row)
    top = list(itertools.islice(objects, 2))
    if len(top) == 1 and not is_header(list(map(column_name, top[0][1]))):
        lists = [value for value in top[0][1].values() if value and isinstance(value, list)]
        tables = [rows for rows in lists if all(isinstance(row, dict) for row in rows)]
        if len(tables) == 1 and is_header(list(map(column_name, tables[0][0]))):
            top = [(f"{path}, row {number}", row) for number, row in enumerate(tables[0], start=1)]
    return (_row(where, cells.items()) for where, cells in itertools.chain(top, objects))


def _csv_rows(path: Path, file: TextIO, is_header: HeaderTest, on_bad_row: BadRowHandler) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    top = list(itertools.islice(file, HEADER_SEARCH_LINES))
    if not any(line.strip() for line in top):
        return
    skipped, delimiter = _find_header(path, top, is_header)
    top = top[skipped:]
    quotes_are_text = delimiter == "\t" and _quotes_are_text(itertools.chain(top, file))
    typed_by_hand = all(line.count(delimiter) == line.count(f"{delimiter} ") for line in top)
    file.seek(0)
    reader = csv.reader(
        itertools.islice(file, skipped, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL,
        skipinitialspace=typed_by_hand,
        strict=True,
    )
    where = f"{path}, line {skipped + 1}"
    try:
        header = [""] * _has_row_names(top, delimiter) + next(reader)
        names = [column_name(heading) for heading in header]
        width = max(index + 1 for index, name in enumerate(names) if name)
        while (where := f"{path}, line {skipped + reader.line_num + 1}") and (cells := next(reader, None)) is not None:
            repeats_header = width > 1 and all(
                column_name(cell) == name for cell, name in itertools.zip_longest(cells, names, fillvalue="")
            )
            if len(cells) >= width and not any(map(str.strip, cells[width:])) and not repeats_header:
                yield _row(where, zip(header, (cell.replace("\r\n", "\n") for cell in cells), strict=False), delimiter)
            elif any(map(str.strip, cells)) and not repeats_header:
                advice = f"A cell that holds {delimiter!r} or a line break needs double quotes."
                on_bad_row(where, f"{len(cells)} cells under {width} headings. {advice}")
    except csv.Error as error:
        raise UserError(f"{where}: {error}. Check its quotes.") from None


def _quotes_are_text(lines: Iterable[str]) -> bool:
    """Many TSV files quote nothing. Each line is then a whole row, and some cell starts with a quote of its own."""
    widths, has_loose_quote = set(), False
    for line in filter(str.strip, lines):
        cells = line.rstrip("\r\n").split("\t")
        widths.add(len(cells))
        has_loose_quote |= any(cell[:1] == '"' and not re.fullmatch(r'("[^"]*")+', cell) for cell in cells)
    return has_loose_quote and len(widths) == 1


def _has_row_names(lines: list[str], delimiter: str) -> bool:
    """R's write.table starts each row with its quoted name, under no heading."""
    lines = [line for line in lines if line.strip()]
    header, *rows = csv.reader(lines, delimiter=delimiter)
    one_more = all(len(cells) == len(header) + 1 for cells in rows) and any(cells[-1] for cells in rows)
    return one_more and all(line.startswith('"') for line in lines)


def _find_header(path: Path, lines: list[str], is_header: HeaderTest) -> tuple[int, str]:
    """Its index and its delimiter. A lone name, such as `Text`, is a title if a fuller header follows."""
    headers = []
    for index, line in enumerate(lines):
        splits = {d: [column_name(cell) for cell in next(csv.reader([line], delimiter=d), [])] for d in DELIMITERS}
        if accepted := [delimiter for delimiter, names in splits.items() if is_header(names)]:
            delimiter = max(accepted, key=lambda delimiter: len(splits[delimiter]))
            if sum(map(bool, splits[delimiter])) > 1:
                return index, delimiter
            headers.append((index, delimiter))
        if headers and line.count('"') % 2:  # The next lines are inside a cell.
            break
    if not headers:
        first = next(line.strip() for line in lines if line.strip())
        raise NoHeaderError(f"{path}: no line at the top names the columns needed. The first is {first[:100]!r}.")
    return headers[0]


def _parquet_rows(path: Path) -> Iterator[Row]:
    """The `datasets` library stores a label as a number, and its names in the file's schema."""
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = stored.get("info", {}).get("features", {}).items()
        names = {column: dict(enumerate(feature["names"])) for column, feature in features if "names" in feature}
        batches = (batch.to_pylist() for batch in file.iter_batches(batch_size=4096))
        for number, cells in enumerate(itertools.chain.from_iterable(batches), start=1):
            cells |= {column: by_id.get(cells[column]) for column, by_id in names.items() if column in cells}
            yield _row(f"{path}, row {number}", ((name, _without_nulls(value)) for name, value in cells.items()))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each nested object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
