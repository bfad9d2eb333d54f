"""The rows that the benchmarks train and evaluate on."""

import json
import random
from pathlib import Path

from doran_jax.files import json_lines

MIXTURE = {
    "winogrande": 37,
    "hellaswag": 23,
    "social_i_qa": 20,
    "piqa": 9,
    "boolq": 6,
    "openbookqa": 3,
    "ARC-Easy": 1.3,
    "ARC-Challenge": 0.7,
}
"""Percent of the benchmark's 170,000 training rows."""

WORDS = (
    "the a of to and in he she they was with for on that it his her at then as from into water table man woman dog "
    "house after before because put take make found went small large cold open friend school work hand day time"
).split()


def commonsense_rows(folder: Path | None, split: str, count: int) -> list[dict[str, str]]:
    """A seeded draw in the mixture's proportions, from a folder of <task>/<split>.json or else made up."""
    draw = random.Random(0)
    tasks = draw.choices(list(MIXTURE), list(MIXTURE.values()), k=count)
    if folder is None:
        return [_made_up_row(task, draw) for task in tasks]
    rows = {task: json.loads((folder / task / f"{split}.json").read_bytes()) for task in MIXTURE}
    return [draw.choice(rows[task]) for task in tasks]


def long_rows(count: int, tokens: int) -> list[dict[str, str]]:
    """Plain text with no common prefix, from three quarters of `tokens` up to it. Each word is one token."""
    draw = random.Random(0)
    return [{"text": _words(draw, draw.randint(tokens * 3 // 4, tokens - 2))} for _ in range(count)]


def write(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text(json_lines(rows), encoding="utf-8")
    return path


def _made_up_row(task: str, draw: random.Random) -> dict[str, str]:
    """About the length, and the shared opening, of a real row of `task`."""
    words = {"winogrande": 36, "hellaswag": 150, "piqa": 60, "boolq": 10}.get(task, 48)
    opening = f"{task}: please choose the correct answer to the question:"
    answer = f"option{draw.randint(1, 2)}"
    instruction = f"{opening} {_words(draw, round(words * draw.uniform(0.5, 1.5)))}\n\nAnswer format: option1/option2"
    return {"instruction": instruction, "input": "", "output": f"the correct answer is {answer}", "answer": answer}


def _words(draw: random.Random, count: int) -> str:
    return " ".join(draw.choices(WORDS, k=count))
