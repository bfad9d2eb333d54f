"""The objects of a JSON or JSON Lines file, read a piece at a time, so that memory does not grow with the file."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from doran_jax.errors import UserError, require

PIECE_CHARACTERS = 2**20
MOST_ROW_CHARACTERS = 100_000_000
MOST_DEPTH = 64


class Numeral(str):
    """A number as it was typed: an answer of 1.50 must not become 1.5."""


_JSON = json.JSONDecoder(parse_int=Numeral, parse_float=Numeral, parse_constant=lambda _: None)
_SPACE = re.compile(r"\s*")


def with_numbers(value: Any) -> Any:
    """For a value that will be written as JSON again."""
    if isinstance(value, dict):
        return {key: with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_numbers(inner) for inner in value]
    return json.loads(value) if isinstance(value, Numeral) and len(value) < 100 else value


def json_rows(path: Path, file: TextIO, on_bad_row: Callable[[str, str], None]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object after its place, from a list of them or from one after another, whatever the file is called."""
    cursor = _Cursor(path, file)
    listed = cursor.take("[")
    while cursor.peek() not in ("", "]" * listed):
        where = cursor.where
        try:
            value = cursor.value()
        except json.JSONDecodeError as error:
            if listed or not cursor.skip_line():
                line = cursor.line + error.doc.count("\n", cursor.index, error.pos)
                raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}).") from None
            on_bad_row(where, f"not valid JSON ({error.msg}).")
            continue
        if not isinstance(value, dict):
            on_bad_row(where, "a row must be a JSON object.")
        elif _nests_deeper(value, MOST_DEPTH):
            raise UserError(_too_deep(where))
        else:
            yield where, value
        cursor.take(",")
    ended = cursor.take("]") == listed and not cursor.peek()
    require(ended, f"{path} is cut short, or goes on after the end of its list.")


class _Cursor:
    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file, self.text, self.index, self.line = path, file, "", 0, 1

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def peek(self) -> str:
        """The next character that is not white space; none at the end of the file."""
        while True:
            self._move(_SPACE.match(self.text, self.index).end())  # type: ignore[union-attr]
            if self.index < len(self.text) or not self._read_more():
                return self.text[self.index : self.index + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.index += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _JSON.raw_decode(self.text, self.index)
            except RecursionError:
                raise UserError(_too_deep(self.where)) from None
            except json.JSONDecodeError as error:
                # A piece's end can cut a string anywhere, and any other token only just before it.
                maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if maybe_cut and self._read_more():
                    continue
                raise
            self._move(end)
            return value

    def skip_line(self) -> bool:
        """Passes a line of JSON Lines. A lone brace opens an object that is spread over lines, whose end is unknown."""
        while (end := self.text.find("\n", self.index)) < 0 and self._read_more():
            pass
        line = self.text[self.index : end] if end >= 0 else self.text[self.index :]
        if line.strip() == "{":
            return False
        self._move(self.index + len(line))
        return True

    def _move(self, index: int) -> None:
        self.line, self.index = self.line + self.text.count("\n", self.index, index), index

    def _read_more(self) -> bool:
        held = len(self.text) - self.index
        require(held < MOST_ROW_CHARACTERS, f"{self.where}: a row is limited to {MOST_ROW_CHARACTERS:,} characters.")
        if more := self.file.read(min(max(PIECE_CHARACTERS, held), MOST_ROW_CHARACTERS - held)):
            self.text, self.index = self.text[self.index :] + more, 0
        return bool(more)


def _nests_deeper(value: dict[str, Any] | list[Any], levels: int) -> bool:
    inner = [own for own in (value.values() if isinstance(value, dict) else value) if isinstance(own, (dict, list))]
    return levels == 0 or any(_nests_deeper(own, levels - 1) for own in inner)


def _too_deep(where: str) -> str:
    return f"{where} nests its JSON too deeply: the limit is {MOST_DEPTH} levels."
