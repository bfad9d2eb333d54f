"""Held-out loss with the default learning rate and with multiples of it, on small parts of real datasets.

python -m benchmarks.defaults --data DIR --task banking77 --rows 200 [TRAIN_FLAGS]. No test split is read.
"""

import collections
import csv
import json
import random
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from benchmarks.measure import run
from benchmarks.workloads import write
from doran_jax.files import read_json

TEXT = ("--model", "HuggingFaceTB/SmolLM2-135M", "--eval.loss-only")
IMAGES = ("--model", "google/vit-base-patch16-224-in21k", "--data.image-size", 64)


@dataclass(frozen=True)
class Options:
    data: Path
    """It holds banking77/train.csv, e2e/train.csv, gsm8k/train.jsonl, and eurosat/ in VTAB's layout."""
    task: Literal["banking77", "e2e", "gsm8k", "eurosat"]
    rows: int
    factors: tuple[float, ...] = (0.5, 2.0)
    """The multiples of the default rate."""


def text_parts(data):
    """Each task's shuffled training rows, and the rows that are set aside from them."""

    def rows(path, prompt, completion):
        with path.open(encoding="utf-8") as file:
            table = csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)
            return [{"prompt": row[prompt], "completion": row[completion]} for row in table]

    banking = rows(data / "banking77/train.csv", "text", "category")
    banking = [row | {"completion": row["completion"].replace("_", " ")} for row in banking]
    e2e, sums = rows(data / "e2e/train.csv", "mr", "ref"), rows(data / "gsm8k/train.jsonl", "question", "answer")
    facts, draw = sorted({row["prompt"] for row in e2e}), random.Random(0)
    for each in (banking, facts, e2e, sums):
        draw.shuffle(each)
    aside = set(facts[:64])  # Each has several descriptions, which stay on one side.
    return {
        "banking77": (banking[:-320], banking[-320:]),
        "e2e": ([row for row in e2e if row["prompt"] not in aside], [r for r in e2e if r["prompt"] in aside][:128]),
        "gsm8k": (sums[:-64], sums[-64:]),
    }


def copy_images(source, listing, folder, each_class):
    counts = collections.Counter()
    for name, label in map(str.split, (source / listing).read_text().splitlines()):
        counts[label] += 1
        if counts[label] <= each_class:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, folder / name)


def main(options, overrides, scratch):
    (folder := scratch / "data").mkdir()
    if options.task == "eurosat":
        copy_images(options.data / "eurosat", "train800.txt", folder / "train", options.rows // 10)
        copy_images(options.data / "eurosat", "val200.txt", folder / "test", 20)
    else:
        training, aside = text_parts(options.data)[options.task]
        write(folder / "train.jsonl", training[: options.rows])
        write(folder / "test.jsonl", aside)
    flags = [*(IMAGES if options.task == "eurosat" else TEXT), "--data.train", folder, "--eval.every", 0, *overrides]

    def trained_rate(name, *rate):
        run("doran_jax", "train", *flags, *rate, "--workdir", scratch / name)
        config, results = (
            read_json(scratch / name / "config.json")["config"],
            read_json(scratch / name / "results.json"),
        )
        used = config["optim"]["learning_rate"]
        print(f"{name}: rate {used:g}, batches of {config['batch_size']}, loss {results['loss']:.4f}", flush=True)
        return used

    default = trained_rate("default")
    for factor in options.factors:
        trained_rate(f"{factor:g}x", "--optim.learning-rate", factor * default)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(*tyro.cli(Options, return_unknown_args=True), Path(scratch))
