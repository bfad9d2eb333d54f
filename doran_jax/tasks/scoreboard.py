"""Multiple-choice accuracy by task, laid out as the paper's Table 3."""

import math
from collections import Counter
from statistics import fmean
from typing import Any

from doran_jax.data.text.commonsense import TASKS

PROTOCOLS = {
    "likelihood": "likelihood (the likeliest of each row's choices; not the paper's protocol)",
    "published": "published (4 beams, 32 new tokens, first choice word; unparsed counts as wrong)",
}
LINES = {"accuracy": "Accuracy %", "error": "Standard error", "majority": "Majority class %", "unparsed": "Unparsed %"}


def tally(predictions: list[dict[str, Any]], protocol: str) -> dict[str, Any]:
    """Scores for each task, and their plain mean."""
    by_task: dict[str, list[dict[str, Any]]] = {task: [] for task in TASKS}
    for prediction in predictions:
        if prediction["protocol"] == protocol:
            by_task.setdefault(prediction["task"], []).append(prediction)
    tasks = {task: _task_scores(rows) for task, rows in by_task.items() if rows}
    means = {name: fmean(scores[name] for scores in tasks.values()) for name in ("accuracy", "majority", "unparsed")}
    error = math.hypot(*(scores["error"] for scores in tasks.values())) / len(tasks)
    return means | {"error": error, "rows": sum(scores["rows"] for scores in tasks.values()), "tasks": tasks}


def _task_scores(rows: list[dict[str, Any]]) -> dict[str, float]:
    accuracy = fmean(row["correct"] for row in rows)
    return {
        "accuracy": accuracy,
        "error": math.sqrt(accuracy * (1 - accuracy) / len(rows)),
        "majority": max(Counter(row["answer"] for row in rows).values()) / len(rows),
        "unparsed": fmean(row["prediction"] is None for row in rows),
        "rows": len(rows),
    }


def table(protocol: str, board: dict[str, Any]) -> str:
    columns = [(TASKS.get(task, task), scores) for task, scores in board["tasks"].items()] + [("Average", board)]

    def line(label: str, cells: list[str]) -> str:
        return f"{label:<16}" + "".join(c.rjust(max(len(n), 5) + 2) for c, (n, _) in zip(cells, columns, strict=True))

    lines = [f"Protocol: {PROTOCOLS[protocol]}", line("", [name for name, _ in columns])]
    for key, label in LINES.items():
        if key != "unparsed" or protocol == "published":
            lines.append(line(label, [f"{100 * scores[key]:.1f}" for _, scores in columns]))
    return "\n".join([*lines, line("Rows", [str(scores["rows"]) for _, scores in columns])])
