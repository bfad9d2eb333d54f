"""Compares decoded answers with their references: exactly, by a final answer, as tool calls, and by chrF."""

import decimal
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from doran_jax.errors import require
from doran_jax.tasks.task import Evaluation

GSM8K_PATTERN = r"#### *(.+)"

Metric = Callable[[str, str], float]


def without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def default_pattern(references: Sequence[str]) -> str | None:
    """GSM8K's mark for the final answer, if every reference ends in one."""
    return GSM8K_PATTERN if all(re.search(r"(?<!#)#### *\S+\s*\Z", text) for text in references) else None


def final_answer(text: str, pattern: str) -> str | None:
    """The pattern's last match, or that match's first group."""
    matches = list(re.finditer(pattern, text))
    return (matches[-1][min(matches[-1].re.groups, 1)] or "").strip() if matches else None


def same_final_answer(first: str, second: str) -> bool:
    """Numbers are compared by value, so 1,000 is 1000.0."""
    numbers = [re.fullmatch(r"(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)\.?", text) for text in (first, second)]
    values = {decimal.Decimal(number[1].replace(",", "")) for number in numbers if number}
    return len(values) == 1 if all(numbers) else first == second


def same_calls(prediction: str, reference: str) -> bool:
    """Whatever the spacing, the order of keys and the calls' ids. Calls that are not written as JSON must be equal."""
    (expected, markup), (found, their_markup) = _json_values(reference), _json_values(prediction)
    names_its_function = all(isinstance(call, dict) and "name" in call for call in expected)
    return found == expected and ((bool(expected) and names_its_function) or markup == their_markup)


def _json_values(text: str) -> tuple[list[Any], str]:
    """The objects in a text, and the rest of it without white space."""
    values, rest, position = [], "", 0
    while (start := text.find("{", position)) >= 0:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            rest, position = rest + text[position : start + 1], start + 1
            continue
        is_call = "name" in value and bool(value.keys() & {"arguments", "parameters"})
        values.append({key: inner for key, inner in value.items() if key != "id" or not is_call})
        rest, position = rest + text[position:start], end
    return values, "".join((rest + text[position:]).split())


def with_metrics(evaluation: Evaluation, metrics: Mapping[str, Metric]) -> Evaluation:
    require(evaluation.predictions, "These rows have no answers for a metric to score.")
    taken = metrics.keys() & {*evaluation.results, *evaluation.predictions[0]}
    require(not taken, f"The results have {sorted(taken)} already. Give the metric another name.")
    predictions = [
        line | {name: float(metric(line["prediction"], line["answer"])) for name, metric in metrics.items()}
        for line in evaluation.predictions
    ]
    means = {name: fmean(line[name] for line in predictions) for name in metrics}
    summary = evaluation.summary + "".join(f"\n{name}: {mean:.4f}" for name, mean in means.items())
    return Evaluation(evaluation.results | means, predictions, summary)


def chrf(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """From 0 to 100, over the whole set. Each prediction may have several references."""
    from sacrebleu.metrics import CHRF  # Slow to import.

    return CHRF().corpus_score(predictions, list(map(list, itertools.zip_longest(*references)))).score
