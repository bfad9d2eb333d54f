"""Multiple-choice rows, as the commonsense benchmark writes them."""

import re

from doran_jax.data.text.records import Record


def choices(record: Record) -> list[str]:
    """The words after `Answer format:`, for a row that is multiple choice."""
    listed = re.search(r"Answer format: *(\w+(?:/\w+)+)\s*$", record.prompt) if record.answer else None
    return listed[1].split("/") if listed else []


def first_choice(text: str, words: list[str]) -> str | None:
    """The published way to read an answer: the first choice word anywhere in the text.

    As upstream, `answer5` counts as an answer, a wrong one, in a question that has four.
    """
    found = re.search("|".join(re.sub(r"\d+$", r"\\d+", word) for word in words), text)
    return found[0] if found else None
