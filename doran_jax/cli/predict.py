"""`doran predict`: labels for new images, or for the rows of a table."""

import csv
import io
import json
import logging
from dataclasses import dataclass
from typing import Any

import tyro

from doran_jax.cli.flags import parse
from doran_jax.cli.use import ReadsData
from doran_jax.errors import require

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Predict(ReadsData):
    """Label images, or folders of them, one to a line. Or label a table's rows, and print it as CSV."""

    files: tyro.conf.Positional[tuple[str, ...]]
    """Label these images, folders of images, or tables."""
    top_k: int = 1
    """Give this many of the likeliest labels."""
    json: bool = False
    """Print one JSON object for each image or row."""


def predict(flags: list[str]) -> None:
    options = parse(Predict, "predict", flags)
    require(options.top_k > 0, "--top-k must be above 0.")
    run = options.open()
    rows = run.predict(options.files, options.top_k)
    if options.json:
        lines = [json.dumps(row, ensure_ascii=False, default=str) for row in rows]
    elif run.task.pretrained.family.task == "vision":
        lines = [_image_line(row) for row in rows if "error" not in row]
    else:
        lines = [_as_csv(rows)]
    for line in lines:
        log.info(line)
    errors = [row["error"] for row in rows if "error" in row]
    require(not errors, "\n".join([f"{len(errors)} of {len(rows)} got no label:", *errors[:100]]))


def _image_line(row: dict[str, Any]) -> str:
    top = row.get("top") or [{"label": row["prediction"], "probability": row["probability"]}]
    return "\t".join([row["image"], *("{label}\t{probability:.3f}".format(**each) for each in top)])


def _as_csv(rows: list[dict[str, Any]]) -> str:
    """The user's columns, then ours. Further labels are `prediction_2`, `probability_2` and so on."""
    flat = []
    for row in rows:
        cells = {name: value for name, value in row.items() if name != "top"}
        for rank, each in enumerate(row.get("top", [])[1:], start=2):
            cells |= {f"prediction_{rank}": each["label"], f"probability_{rank}": each["probability"]}
        flat.append(
            {name: json.dumps(v, default=str) if isinstance(v, list | dict) else v for name, v in cells.items()}
        )
    names = list({name: None for cells in flat for name in cells})
    text = io.StringIO()
    writer = csv.DictWriter(text, sorted(names, key=lambda name: name == "error"), lineterminator="\n")
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue().removesuffix("\n")
