"""Held-out loss, exact match, and the two protocols for multiple choice."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from doran_jax.config import Config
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
MATCHABLE_TOKENS = 64
"""Answers are decoded by default if at least half of them are this short."""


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


def references_of(questions: list[Question]) -> list[Example]:
    return [example for question in questions for example in question.encoded.examples]


def losses(questions: list[Question], scores: list[np.ndarray], on_prompt: bool) -> dict[str, float]:
    """From the log-probabilities of `references_of(questions)`. If they cover prompts, the response's loss is added."""
    parts = {"loss": scores}
    if on_prompt:
        lasts = np.cumsum([len(question.encoded.examples) for question in questions]) - 1
        parts["response_loss"] = [scores[last][-len(q.response) :] for last, q in zip(lasts, questions, strict=True)]
    return {name: -float(np.concatenate(part).mean(dtype=np.float64)) for name, part in parts.items()}


def evaluate(generator: Generator, questions: list[Question], run: Config) -> Evaluation:
    config, references = run.eval, references_of(questions)
    by_likelihood = bool(questions[0].choices) and "likelihood" in config.protocols
    options = [example for question in questions for example in question.choices.values()] if by_likelihood else []
    # One pass scores both, and a choice costs only the tokens in which it differs from the reference.
    scores = score(generator.model, generator.params, references + options, generator.resumable)
    results: dict[str, Any] = losses(questions, scores[: len(references)], run.data.train_on_prompt)
    results["examples"] = len(questions)
    generator.resumable.save_results(results)
    on_responses = f" ({results['response_loss']:.4f} on their responses)" if "response_loss" in results else ""
    heading = f"Held-out loss {results['loss']:.4f} on {len(questions)} rows{on_responses}."

    if questions[0].choices:
        predictions: list[dict[str, Any]] = []
        for protocol in dict.fromkeys(config.protocols):
            likelihood = protocol == "likelihood"
            made = _likeliest(questions, scores[len(references) :]) if likelihood else _published(generator, questions)
            predictions += [_prediction(q, protocol, q.record.answer, p) for q, p in zip(questions, made, strict=True)]
        boards = {protocol: scoreboard.tally(predictions, protocol) for protocol in config.protocols}
        results |= {"accuracy": boards[config.protocols[0]]["accuracy"], "protocols": boards}
        return Evaluation(results, predictions, "\n\n".join([heading, *map(scoreboard.table, boards, boards.values())]))

    answerable = [question for question in questions if question.record.shape != "text"]
    if not answerable or config.exact_match is False:
        return Evaluation(results, [], heading)
    if not config.exact_match and np.median([len(question.response) for question in answerable]) > MATCHABLE_TOKENS:
        advice = "The answers are too long to match exactly; `doran eval --exact-match True` decodes them anyway."
        return Evaluation(results, [], f"{heading} {advice}")
    predictions = _exact_match(generator, answerable)
    results["accuracy"] = float(np.mean([prediction["correct"] for prediction in predictions]))
    results["cut"] = sum(prediction["cut"] for prediction in predictions)
    cut = f" {results['cut']} answers were cut at their token limit." if results["cut"] else ""
    lines = [f"{heading} Exact-match accuracy {results['accuracy']:.3f}.{cut}"]
    for shown in predictions[:SAMPLES_SHOWN]:
        lines += [
            f"  {shown['prompt'][-100:]!r}",
            f"    {'✓' if shown['correct'] else '✗'} {shown['prediction'][:100]!r}{' (cut)' * shown['cut']}",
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
        {"prediction": first_choice(text, list(question.choices)), "text": text, "cut": text.cut}
        for question, text in zip(questions, texts, strict=True)
    ]


def _exact_match(generator: Generator, questions: list[Question]) -> list[dict[str, Any]]:
    """Compares text, less the white space around it. An answer that has not ended within its budget is wrong."""
    budgets = [(len(question.response) // 8 + 2) * 8 for question in questions]
    texts = generator.texts([question.prompt for question in questions], Decoding(max(budgets)), budgets=budgets)
    predictions = []
    for question, text in zip(questions, texts, strict=True):
        answer = generator.text(question.response.tolist()).strip()
        outcome = {"prediction": text.strip(), "correct": text.strip() == answer and not text.cut, "cut": text.cut}
        predictions.append(_prediction(question, "exact_match", answer, outcome))
    return predictions
