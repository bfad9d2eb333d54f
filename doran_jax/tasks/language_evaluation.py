"""Held-out loss, exact match, and the two protocols for multiple choice."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from doran_jax.config import EvalConfig
from doran_jax.data.order import sample
from doran_jax.data.text.choices import choices, first_choice
from doran_jax.data.text.encoding import Encoded, Encoder, Example
from doran_jax.data.text.records import Record
from doran_jax.errors import require
from doran_jax.models.sampling import Decoding
from doran_jax.tasks import scoreboard
from doran_jax.tasks.generation import Generator
from doran_jax.tasks.packed_text import score
from doran_jax.tasks.task import Evaluation

PUBLISHED_DECODING = Decoding(max_new_tokens=32, beams=4)
SAMPLES_SHOWN = 3


class Question(NamedTuple):
    task: str
    row: int
    record: Record
    encoded: Encoded
    choices: dict[str, Example]
    """For multiple choice: the prompt followed by each choice's response, with no end token."""

    @property
    def prompt(self) -> np.ndarray:
        last = self.encoded.examples[-1]
        return last.tokens[: last.response_start]

    @property
    def response(self) -> np.ndarray:
        return self.encoded.examples[-1].tokens[len(self.prompt) :]


def prepare(tasks: dict[str, Iterable[Record]], encoder: Encoder, limit: int | None, seed: int) -> list[Question]:
    questions = []
    for task, unread in tasks.items():
        every = list(unread)
        rows = sample(len(every), limit, seed)
        records = [every[row] for row in rows]
        variants = [_variants(record) for record in records]
        encoded_variants = encoder.encode(variant for own in variants for variant in own.values())
        for row, record, encoded, own in zip(rows, records, encoder.encode(records), variants, strict=True):
            question = Question(task, row, record, encoded, {})
            for word in own:
                last = next(encoded_variants).examples[-1]
                tokens = np.concatenate([question.prompt, last.tokens[last.response_start : -1]])
                question.choices[word] = Example(tokens, np.arange(len(tokens)) >= len(question.prompt))
            questions.append(question)
    odd = next((q for q in questions if bool(q.choices) != bool(questions[0].choices)), None)
    require(not odd, f"{odd and odd.record.where}: multiple-choice and free-form rows are mixed. Evaluate them apart.")
    return questions


def _variants(record: Record) -> dict[str, Record]:
    words = choices(record)
    before, found, after = record.response.rpartition(record.answer) if words else ("", "", "")
    require(
        not words or (found and record.answer in words),
        f"{record.where}: the answer {record.answer!r} must be one of {words}, and appear in the output.",
    )
    return {word: dataclasses.replace(record, response=before + word + after) for word in words}


def evaluate(generator: Generator, questions: list[Question], config: EvalConfig) -> Evaluation:
    references = [example for question in questions for example in question.encoded.examples]
    by_likelihood = bool(questions[0].choices) and "likelihood" in config.protocols
    options = [example for question in questions for example in question.choices.values()] if by_likelihood else []
    # One pass scores both, and a choice costs only the tokens in which it differs from the reference.
    scores = score(generator.model, generator.params, references + options)
    loss = -float(np.concatenate(scores[: len(references)]).mean(dtype=np.float64))
    results: dict[str, Any] = {"loss": loss, "examples": len(questions)}
    heading = f"Held-out loss {loss:.4f} on {len(questions)} rows."

    if questions[0].choices:
        predictions: list[dict[str, Any]] = []
        for protocol in dict.fromkeys(config.protocols):
            likelihood = protocol == "likelihood"
            made = _likeliest(questions, scores[len(references) :]) if likelihood else _published(generator, questions)
            predictions += [_prediction(q, protocol, q.record.answer, p) for q, p in zip(questions, made, strict=True)]
        boards = {protocol: scoreboard.tally(predictions, protocol) for protocol in config.protocols}
        results |= {"accuracy": boards[config.protocols[0]]["accuracy"], "protocols": boards}
        return Evaluation(results, predictions, "\n\n".join([heading, *map(scoreboard.table, boards, boards.values())]))

    answerable = [
        question for question in questions if question.record.shape != "text" and config.exact_match is not False
    ]
    if not answerable:
        return Evaluation(results, [], heading)
    predictions = _exact_match(generator, answerable)
    results["accuracy"] = float(np.mean([prediction["correct"] for prediction in predictions]))
    lines = [f"{heading} Exact-match accuracy {results['accuracy']:.3f}."]
    for shown in predictions[:SAMPLES_SHOWN]:
        lines += [
            f"  {shown['prompt'][-100:]!r}",
            f"    {'✓' if shown['correct'] else '✗'} {shown['prediction'][:100]!r}",
        ]
    return Evaluation(results, predictions, "\n".join(lines))


def _prediction(question: Question, protocol: str, answer: str, made: dict[str, Any]) -> dict[str, Any]:
    record = question.record
    prompt = record.history[-1]["content"] if record.history else record.prompt
    about = {"task": question.task, "row": question.row, "protocol": protocol, "prompt": prompt, "answer": answer}
    return about | {"correct": made["prediction"] == answer} | made


def _likeliest(questions: list[Question], scores: list[np.ndarray]) -> list[dict[str, Any]]:
    totals = (float(own.sum()) for own in scores)
    by_word = [{word: next(totals) for word in question.choices} for question in questions]
    return [{"prediction": max(own, key=own.__getitem__), "log_likelihoods": own} for own in by_word]


def _published(generator: Generator, questions: list[Question]) -> list[dict[str, Any]]:
    texts = generator.texts([question.prompt for question in questions], PUBLISHED_DECODING)
    return [
        {"prediction": first_choice(text, list(question.choices)), "text": text}
        for question, text in zip(questions, texts, strict=True)
    ]


def _exact_match(generator: Generator, questions: list[Question]) -> list[dict[str, Any]]:
    """Compares text, less the white space around it. An answer that has not ended within the budget is wrong."""
    budget = (max(len(question.response) for question in questions) // 8 + 2) * 8
    made = generator.tokens([question.prompt for question in questions], Decoding(max_new_tokens=budget))
    predictions = []
    for question, tokens in zip(questions, made, strict=True):
        text, answer = generator.text(tokens).strip(), generator.text(question.response.tolist()).strip()
        correct = text == answer and tokens[-1] in generator.stops
        predictions.append(_prediction(question, "exact_match", answer, {"prediction": text, "correct": correct}))
    return predictions
