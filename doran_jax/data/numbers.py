"""A table's columns as numbers, whichever decimal mark the file was saved with."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from doran_jax.data.tables import NoHeaderError, column_name, is_semicolon_separated, read_table
from doran_jax.errors import UserError, require

MOST_CELLS = 20_000_000
_GRAMMARS = {
    mark: re.compile(rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, group in ((".", ", '"), (",", ". '"))
}
"""By decimal mark. The other mark, a space or an apostrophe may set off thousands."""
_TIDY = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "})


class Numbers(NamedTuple):
    names: list[str]
    values: np.ndarray
    """`[rows, names]`."""
    places: list[str]
    """Each row's file and line."""


def read_numbers(path: Path, columns: Sequence[str], with_others: bool = False) -> Numbers:
    """The named columns, followed if asked by all the rest."""
    names, cells = [column_name(name) for name in columns], []
    places: list[str] = []
    wanted = set(names)

    def is_header(header: list[str]) -> bool:
        return wanted <= set(header) and len(header) > with_others

    try:
        for where, row, *_ in read_table(path, is_header):
            if with_others and not places:
                names += [name for name in row if name not in names]
            places.append(where)
            cells += [_text(row.get(name), where, name) for name in names]
            require(len(cells) <= MOST_CELLS, f"{path} is over the limit of {MOST_CELLS:,} cells.")
    except NoHeaderError as error:
        raise UserError(f"{error} It must have {', '.join(columns)}{' and others' * with_others}.") from None
    require(places, f"{path} has no rows.")

    def at(index: int) -> str:
        return f"{places[index // len(names)]}: {names[index % len(names)]} is {cells[index][:40]!r}"

    mark = _decimal_mark(cells, at, ",." if is_semicolon_separated(path, is_header) else ",")
    plain = str.maketrans(dict.fromkeys(".,' ") | {mark: "."})
    values = np.array([float(cell.translate(plain)) for cell in cells])
    require(np.isfinite(values).all(), f"{at(int(np.isfinite(values).argmin()))}, which is too large.")
    return Numbers(names, values.reshape(len(places), -1), places)


def _text(value: Any, where: str, name: str) -> str:
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.17e}"  # Parquet's numbers, in a form that only a decimal point explains.
    text = "" if value is None else str(value).strip().translate(_TIDY)
    require(text, f"{where}: {name} is missing or empty.")
    return text


def _decimal_mark(cells: list[str], at: Callable[[int], str], doubtful: str) -> str:
    """Most cells can be read only one way, and they decide for those like 1,234 that can be read both ways.

    If none decides, a cell with a `doubtful` mark is refused. Where semicolons part the cells, 1.234 is doubtful too.
    """
    witnesses: dict[str, int] = {}
    for index, cell in enumerate(cells):
        marks = [mark for mark, grammar in _GRAMMARS.items() if grammar.fullmatch(cell)]
        if not marks:
            raise UserError(f"{at(index)}, which is not a number. --inputs chooses the columns to use.")
        if len(marks) == 1 or any(mark in cell for mark in doubtful):
            witnesses.setdefault("".join(marks), index)
    if "." in witnesses and "," in witnesses:
        raise UserError(f"Decimal points and commas are mixed. {at(witnesses['.'])}; {at(witnesses[','])}.")
    if witnesses.keys() == {".,"}:
        raise UserError(
            f"{at(witnesses['.,'])}, and nothing shows if that marks decimals or thousands. "
            "Save the file with no thousands separators, or with a fourth decimal."
        )
    return "," if "," in witnesses else "."
