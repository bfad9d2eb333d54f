"""A classifier's scores and predictions, for text and images alike."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

MOST_MATRIX_CLASSES = 200
"""With more, only the confusions that occur are stored."""
SHOWN = 3


def ranked(labels: Sequence[str], log_probs: np.ndarray, top: int = 1) -> dict[str, Any]:
    """One example's likeliest label with its probability, and the `top` likeliest if that is more than one."""
    best = [
        {"label": labels[id], "probability": float(np.exp(log_probs[id]))}
        for id in np.argsort(-log_probs, kind="stable")[:top]
    ]
    return {"prediction": best[0]["label"], "probability": best[0]["probability"]} | ({"top": best} if top > 1 else {})


def class_scores(labels: Sequence[str], predictions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """From each example's `answer` and `prediction`. Macro-F1 is over the classes that occur as either."""
    pairs = Counter((row["answer"], row["prediction"]) for row in predictions)
    actual = Counter(row["answer"] for row in predictions)
    predicted = Counter(row["prediction"] for row in predictions)
    per_class = {
        label: {
            "precision": pairs[label, label] / max(predicted[label], 1),
            "recall": pairs[label, label] / max(actual[label], 1),
            "f1": 2 * pairs[label, label] / (actual[label] + predicted[label]),
            "examples": actual[label],
        }
        for label in labels
        if label in actual or label in predicted
    }
    scores = {
        "accuracy": sum(pairs[label, label] for label in actual) / len(predictions),
        "macro_f1": fmean(scores["f1"] for scores in per_class.values()),
        "majority": max(actual.values()) / len(predictions),
        "accuracy_per_class": {label: per_class[label]["recall"] for label in per_class if label in actual},
        "per_class": per_class,
        "confusions": [
            {"answer": answer, "prediction": prediction, "count": count}
            for (answer, prediction), count in pairs.most_common()
            if answer != prediction
        ],
    }
    if len(labels) > MOST_MATRIX_CLASSES:
        return scores
    return scores | {"labels": list(labels), "confusion_matrix": [[pairs[a, b] for b in labels] for a in labels]}


def summary(scores: dict[str, Any]) -> str:
    recalls = scores["accuracy_per_class"]
    weakest = ", ".join(f"{label} {recalls[label]:.2f}" for label in sorted(recalls, key=recalls.get)[:SHOWN])
    confusions = ", ".join("{answer} as {prediction} ({count})".format(**pair) for pair in scores["confusions"][:SHOWN])
    return (
        f"Accuracy {scores['accuracy']:.4f} (majority class {scores['majority']:.4f}), "
        f"macro-F1 {scores['macro_f1']:.4f}.\nWeakest classes: {weakest}."
    ) + f"\nCommonest confusions: {confusions}." * bool(confusions)
