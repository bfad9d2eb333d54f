"""Held-out rows, encoded for scoring."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from doran_jax.data.order import sample
from doran_jax.data.row_notes import RowNotes
from doran_jax.data.text.choices import choices
from doran_jax.data.text.encoding import Encoded, Encoder
from doran_jax.data.text.example import Example
from doran_jax.data.text.records import Record
from doran_jax.errors import require


class Question(NamedTuple):
    task: str
    row: int
    encoded: Encoded
    choices: dict[str, Example]
    """For multiple choice: the prompt followed by each choice's response, with no end token."""

    @property
    def record(self) -> Record:
        return self.encoded.record

    @property
    def prompt(self) -> np.ndarray:
        last = self.encoded.examples[-1]
        return last.tokens[: last.response_start]

    @property
    def response(self) -> np.ndarray:
        return self.encoded.examples[-1].tokens[len(self.prompt) :]

    def prediction(self, protocol: str, answer: str, outcome: dict[str, Any]) -> dict[str, Any]:
        """A line of predictions.jsonl."""
        record = self.record
        place = {"task": self.task, "row": self.row} | ({"message": len(record.history) + 1} if record.history else {})
        prompt = record.history[-1]["content"] if record.history else record.prompt
        line = place | {"protocol": protocol, "prompt": prompt} | ({"input": record.input} if record.input else {})
        return line | {"answer": answer, "correct": outcome["prediction"] == answer} | outcome


def prepare(
    tasks: dict[str, Iterable[Record]], encoder: Encoder, limit: int | None, seed: int, notes: RowNotes
) -> list[Question]:
    questions = []
    for task, unread in tasks.items():
        records = list(unread)
        rows = {id(records[row]): row for row in sample(len(records), limit, seed)}
        chosen = [records[row] for row in rows.values() if _has_its_answer(records[row], notes)]
        questions += [Question(task, rows[id(each.record)], each, {}) for each in encoder.encode(chosen, notes)]
    variants = encoder.encode(variant for question in questions for variant in _variants(question.record))
    for question in questions:
        for word in choices(question.record):
            last = next(variants).examples[-1]
            tokens = np.concatenate([question.prompt, last.tokens[last.response_start : -1]])
            question.choices[word] = Example(tokens, np.arange(len(tokens)) >= len(question.prompt))
    list(variants)  # Raises if a choice was a bad row.
    for question in questions:
        kinds = [
            (bool(each.choices), each.record.shape == "label", not each.record.rejected)
            for each in (question, questions[0])
        ]
        mixed = "multiple-choice, labelled, paired and free-form rows are mixed. Evaluate them apart."
        require(kinds[0] == kinds[1], f"{question.record.where}: {mixed}")
    return questions


def each_turn(questions: list[Question], encoder: Encoder) -> list[Question]:
    """A question for each reply that is taught, after the conversation's own earlier turns."""
    encoder = dataclasses.replace(encoder, config=dataclasses.replace(encoder.config, train_on_prompt=False))
    turns = []
    for question in questions:
        record, messages = question.record, question.record.messages
        replies = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        taught = [index for index in replies[:-1] if index not in record.untaught]
        earlier = [record.with_messages(messages[: index + 1], frozenset(range(index))) for index in taught]
        turns += [*(question._replace(encoded=encoded) for encoded in encoder.encode(earlier)), question]
    return turns


def _has_its_answer(record: Record, notes: RowNotes) -> bool:
    words = choices(record)
    if words and not (record.answer in words and record.answer in record.response):
        notes.add_bad(record.where, f"the answer {record.answer!r} must be one of {words}, and appear in the output.")
        return False
    return True


def _variants(record: Record) -> list[Record]:
    words = choices(record)
    before, _, after = record.response.rpartition(record.answer) if words else ("", "", "")
    return [dataclasses.replace(record, response=before + word + after) for word in words]
