"""What became of the rows of a source, gathered so that one message can name them all."""

import collections
import itertools
from collections.abc import Collection

from doran_jax.errors import UserError

MOST_BAD_ROWS_LISTED = 1000
MOST_NOTED_ROWS_LISTED = 10
MOST_CAUSES_LISTED = 100


class BadRow(UserError):
    """A fault of one row, which the other rows survive. Whoever catches it knows the row's place."""


def require_of_row(condition: object, cause: str) -> None:
    if not condition:
        raise BadRow(cause)


class RowNotes:
    """Places are the keys of dicts, so that they stay in order and a file that is read twice counts once."""

    def __init__(self, skip_bad_rows: bool = False) -> None:
        self.skip_bad_rows = skip_bad_rows
        self.bad: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self.remarks: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self.unused_columns: dict[str, None] = {}

    def add_bad(self, where: str, cause: str) -> None:
        self.bad[cause][where] = None

    def add(self, where: str, remark: str) -> None:
        self.remarks[remark][where] = None

    def require_no_bad_rows(self) -> None:
        if self.bad and not self.skip_bad_rows:
            advice = f"Fix the {self._bad_count} above, or give --data.skip-bad-rows."
            raise UserError("\n".join([*self._bad_lines(MOST_BAD_ROWS_LISTED), advice]))

    def lines(self) -> list[str]:
        lines = [f"Unused columns: {', '.join(map(repr, self.unused_columns))}."] if self.unused_columns else []
        lines += self.remark_lines()
        if self.bad:
            lines += [f"Skipped {self._bad_count}:", *(f"  {line}" for line in self._bad_lines(MOST_NOTED_ROWS_LISTED))]
        return lines

    def remark_lines(self) -> list[str]:
        return [
            f"In {_rows(len(places))}, {remark} ({_listed(places, MOST_NOTED_ROWS_LISTED)})."
            for remark, places in self.remarks.items()
        ]

    def errors(self) -> dict[str, str]:
        """A message for each bad row, by its place."""
        return {where: _located(where, cause) for cause, places in self.bad.items() for where in places}

    @property
    def _bad_count(self) -> str:
        return _rows(sum(map(len, self.bad.values()))).replace("row", "bad row")

    def _bad_lines(self, most_places: int) -> list[str]:
        causes = itertools.islice(self.bad.items(), MOST_CAUSES_LISTED)
        lines = [_located(_listed(places, most_places), cause) for cause, places in causes]
        others = len(self.bad) - len(lines)
        return lines + [f"And {others:,} other faults."] * (others > 0)


def _located(where: str, cause: str) -> str:
    """The fault of a whole file names it already."""
    return cause if cause.startswith(where) else f"{where}: {cause}"


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _listed(places: Collection[str], most: int) -> str:
    """Names each file once: `a.csv, line 2, line 5`."""
    parts = (place.rpartition(", ") for place in itertools.islice(places, most))
    by_file = itertools.groupby(parts, lambda part: part[0] + part[1])
    listed = "; ".join(file + ", ".join(line for *_, line in lines) for file, lines in by_file)
    return listed + f" and {len(places) - most:,} more" * (len(places) > most)
