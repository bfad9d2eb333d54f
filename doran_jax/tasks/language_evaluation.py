"""Held-out loss, and the scores that fit the rows: labels, multiple choice, or decoded answers."""

import collections
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from doran_jax.config import EvalConfig
from doran_jax.data.text.choices import first_choice
from doran_jax.data.text.example import Example
from doran_jax.errors import require
from doran_jax.models.sampling import Decoding
from doran_jax.tasks import answer_scores, class_scores, scoreboard
from doran_jax.tasks.generation import Answer, Generator
from doran_jax.tasks.questions import Question

PUBLISHED_DECODING = Decoding(max_new_tokens=32, beams=4)
SHOWN_CHARACTERS = 100
SAMPLES_SHOWN = 3
LEAST_REASONING_TOKENS = 256


class Scores(NamedTuple):
    """What an evaluation adds to the loss."""

    results: dict[str, Any]
    predictions: list[dict[str, Any]]
    summary: str


def references_of(questions: list[Question]) -> list[Example]:
    return [example for question in questions for example in question.encoded.examples]


def losses(questions: list[Question], scores: list[np.ndarray], on_prompt: bool) -> dict[str, float]:
    """From the log-probabilities of `references_of(questions)`. If they cover prompts, the responses' loss is added."""
    log_probs = np.concatenate(scores[: len(references_of(questions))], dtype=np.float64)
    if not on_prompt:
        return {"loss": -float(log_probs.mean())}
    is_response = np.concatenate([mask[1:] for question in questions for mask in question.encoded.response_masks])
    return {"loss": -float(log_probs.mean()), "response_loss": -float(log_probs[is_response].mean())}


def score_labels(questions: list[Question], labels: list[str], log_probs: np.ndarray) -> Scores:
    predictions = [
        question.prediction("label", question.record.answer, class_scores.ranked(labels, row))
        for question, row in zip(questions, log_probs, strict=True)
    ]
    results = class_scores.class_scores(labels, predictions)
    return Scores(results, predictions, f" {class_scores.summary(results)}")


def score_choices(
    generator: Generator, questions: list[Question], choice_scores: list[np.ndarray], config: EvalConfig
) -> Scores:
    predictions: list[dict[str, Any]] = []
    for protocol in dict.fromkeys(config.protocols):
        outcomes = (
            _likeliest(questions, choice_scores) if protocol == "likelihood" else _published(generator, questions)
        )
        predictions += [q.prediction(protocol, q.record.answer, o) for q, o in zip(questions, outcomes, strict=True)]
    boards = {protocol: scoreboard.tally(predictions, protocol) for protocol in config.protocols}
    results = {"accuracy": boards[config.protocols[0]]["accuracy"], "protocols": boards}
    return Scores(results, predictions, "\n\n".join(["", *map(scoreboard.table, boards, boards.values())]))


def _likeliest(questions: list[Question], scores: list[np.ndarray]) -> list[dict[str, Any]]:
    totals = (float(log_probs.sum()) for log_probs in scores)
    rows = [{word: next(totals) for word in question.choices} for question in questions]
    return [{"prediction": max(by_word, key=by_word.__getitem__), "log_likelihoods": by_word} for by_word in rows]


def _published(generator: Generator, questions: list[Question]) -> list[dict[str, Any]]:
    texts = generator.texts([question.prompt for question in questions], PUBLISHED_DECODING)
    return [
        {"prediction": first_choice(text, list(question.choices)), "text": text, "cut": text.cut}
        for question, text in zip(questions, texts, strict=True)
    ]


def answer_pattern(questions: list[Question], config: EvalConfig) -> str | None:
    """Checked against the references, before any training."""
    if not config.answer_pattern:
        return answer_scores.default_pattern([question.record.response for question in questions])
    for record in (question.record for question in questions if not _is_call(question)):
        is_found = answer_scores.final_answer(record.response, config.answer_pattern) is not None
        require(
            is_found, f"{record.where}: --eval.answer-pattern {config.answer_pattern!r} finds nothing in its answer."
        )
    return config.answer_pattern


def score_answers(generator: Generator, questions: list[Question], config: EvalConfig) -> Scores:
    """Rows with one prompt share one decoded answer, and chrF takes all their references."""
    if not questions or not config.exact_match:
        return Scores({}, [], "")
    pattern = answer_pattern(questions, config)
    is_asked_for = config.every_turn or pattern
    if not is_asked_for and np.median([len(question.response) for question in questions]) > config.longest_answer:
        advice = "The answers are too long to match exactly; `doran eval --eval.exact-match` decodes them anyway."
        return Scores({}, [], f" {advice}")
    groups: dict[bytes, list[Question]] = collections.defaultdict(list)
    for question in questions:
        groups[question.prompt.tobytes()].append(question)
    budgets = [config.max_new_tokens or _budget(group, bool(pattern)) for group in groups.values()]
    decoded = generator.texts([group[0].prompt for group in groups.values()], Decoding(max(budgets)), budgets=budgets)
    answers = dict(zip(groups, decoded, strict=True))
    predictions = [_judged(generator, q, answers[q.prompt.tobytes()], pattern) for q in questions]
    results: dict[str, Any] = {
        "accuracy": fmean(prediction["correct"] for prediction in predictions),
        "cut": sum(prediction["cut"] for prediction in predictions),
    }
    if calls := [line["correct"] for line in predictions if line["protocol"] == "tool_call"]:
        results["tool_call_accuracy"] = fmean(calls)
    if pattern:
        results["unparsed"] = fmean(line.get("final_prediction", "") is None for line in predictions)
    references = {key: [q.record.response for q in group if not _is_call(q)] for key, group in groups.items()}
    if references := {key: texts for key, texts in references.items() if texts}:
        results["chrf"] = answer_scores.chrf(
            [answer_scores.without_reasoning(answers[key]) for key in references],
            [list(map(answer_scores.without_reasoning, texts)) for texts in references.values()],
        )
    return Scores(results, predictions, _answers_summary(results, predictions, pattern))


def _is_call(question: Question) -> bool:
    return "tool_calls" in (question.record.reply_fields or {})


def _budget(group: list[Question], has_final_answer: bool) -> int:
    """Room for an answer that is right and twice as long as any reference."""
    longest = max(len(question.response) for question in group)
    return max((longest // 4 + 2) * 8, LEAST_REASONING_TOKENS * has_final_answer)


def _judged(generator: Generator, question: Question, answer: Answer, pattern: str | None) -> dict[str, Any]:
    """Reasoning, and white space around an answer, are not compared. An answer that has not ended is wrong."""
    reference = generator.text(question.response.tolist()).strip()
    said, expected = answer_scores.without_reasoning(answer), answer_scores.without_reasoning(reference)
    outcome: dict[str, Any] = {"prediction": answer.strip(), "cut": answer.cut}
    if _is_call(question):
        protocol, is_right = "tool_call", answer_scores.same_calls(said, expected)
    elif pattern:
        found, wanted = (answer_scores.final_answer(text, pattern) for text in (answer, question.record.response))
        outcome |= {"final_prediction": found, "final_answer": wanted}
        protocol, is_right = "final_answer", found is not None and answer_scores.same_final_answer(found, wanted or "")
    else:
        protocol, is_right = "exact_match", said == expected
    saved_reference = reference if _is_call(question) else question.record.response.strip()
    return question.prediction(protocol, saved_reference, outcome | {"correct": is_right and not answer.cut})


def _answers_summary(results: dict[str, Any], predictions: list[dict[str, Any]], pattern: str | None) -> str:
    if pattern:
        parts = [f"Final-answer accuracy {results['accuracy']:.3f} by {pattern!r} ({results['unparsed']:.1%} unparsed)"]
    else:
        parts = [f"Exact-match accuracy {results['accuracy']:.3f}"]
    parts += [f"tool calls {results['tool_call_accuracy']:.3f}"] if "tool_call_accuracy" in results else []
    parts += [f"chrF {results['chrf']:.1f}"] if "chrf" in results else []
    cut = f" {results['cut']} answers were cut at their token limit." if results["cut"] else ""
    lines = [f" {', '.join(parts)}.{cut}"]
    for shown in list({line["prompt"]: line for line in predictions}.values())[:SAMPLES_SHOWN]:
        prediction, answer = (_excerpt(shown[name], from_end=bool(pattern)) for name in ("prediction", "answer"))
        lines += [
            f"  {_excerpt(shown['prompt'], from_end=True)}",
            f"    {'✓' if shown['correct'] else '✗'} {prediction}{' (cut)' * shown['cut']}",
            f"    expected {answer}",
        ]
    return "\n".join(lines)


def _excerpt(text: str, from_end: bool) -> str:
    if len(text) <= SHOWN_CHARACTERS:
        return repr(text)
    return f"…{text[-SHOWN_CHARACTERS:]!r}" if from_end else f"{text[:SHOWN_CHARACTERS]!r}…"
