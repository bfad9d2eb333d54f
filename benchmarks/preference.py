"""Times DPO beside TRL's trainer with PEFT's DoRA: python -m benchmarks.preference --help

With --learn, it instead trains with the defaults on a made-up preference, and prints the held-out scores.
Otherwise pairs are made from a CSV of `text` and `category`, such as Banking77: the right intent, and another.
"""

import csv
import itertools
import json
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmarks import workloads
from benchmarks.measure import SAME_ALLOCATOR, Side, fastest, run, train
from doran_jax.config import PROJECTIONS


@dataclass(frozen=True)
class Options:
    """Both sides train rank 8 on all projections, with no dropout, and compute the reference in each step."""

    data: Path | None = None
    learn: Path | None = None
    """A folder for the made-up pairs and their run."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    batch_size: int = 16
    steps: int = 5
    rounds: int = 2
    micro_batches: tuple[int, ...] = (4, 8, 16)
    """What the peer may choose from."""
    peer_dtype: str = "bfloat16"
    as_peer: bool = False
    """Only time TRL, and print its steps as JSON."""


def pairs(path):
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    draw, labels = random.Random(0), sorted({row["category"] for row in rows})

    def reply(label):
        return [{"role": "assistant", "content": f"This is about {label.replace('_', ' ')}."}]

    return [
        {
            "prompt": [{"role": "user", "content": row["text"].strip()}],
            "chosen": reply(row["category"]),
            "rejected": reply(draw.choice([label for label in labels if label != row["category"]])),
        }
        for row in draw.sample(rows, 512)
    ]


def plain_or_hedged(count, hedges, seed):
    """Both replies have the right sum. The rejected one hedges."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        a, b = draw.randrange(100), draw.randrange(100)
        plain = draw.choice(["It is {}.", "That makes {}.", "The sum is {}.", "You get {}."]).format(a + b)
        rows.append({"prompt": f"What is {a} + {b}?", "chosen": plain, "rejected": draw.choice(hedges).format(a + b)})
    return rows


def learn(options):
    """The held-out pairs hedge in words that training never had."""
    trained = ["Maybe {}?", "I guess it is {}.", "It might be {}.", "Probably {}, I think.", "It is {}, more or less."]
    unseen = ["Perhaps it is {}.", "It could be {}.", "I suppose that makes {}.", "The sum is possibly {}."]
    (options.learn / "pairs").mkdir(parents=True)
    workloads.write(options.learn / "pairs/train.jsonl", plain_or_hedged(320, trained, seed=0))
    workloads.write(options.learn / "pairs/test.jsonl", plain_or_hedged(200, unseen, seed=1))
    flags = ["--model", options.model, "--data.train", options.learn / "pairs", "--batch-size", options.batch_size]
    print(run("doran_jax", "train", *flags, "--workdir", options.learn / "run").output)


def trl_steps(options, micro_batch):
    import datasets
    import peft
    import transformers
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        settings = trl.DPOConfig(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=options.batch_size // micro_batch,
            model_init_kwargs={"dtype": options.peer_dtype},
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to=[],
        )
        targets = [f"{name}_proj" for name in PROJECTIONS]
        trainer = trl.DPOTrainer(
            options.model,
            args=settings,
            train_dataset=datasets.Dataset.from_list(pairs(options.data)),
            peft_config=peft.LoraConfig(r=8, lora_alpha=16, use_dora=True, target_modules=targets),
            callbacks=[Clock()],
        )
        for printer in (transformers.ProgressCallback, transformers.PrinterCallback):
            trainer.remove_callback(printer)
        trainer.train()
    return [{"examples": options.batch_size, "seconds": end - start} for start, end in itertools.pairwise(ends)]


def peer(options, steps, micro_batches):
    flags = ["--data", options.data, "--model", options.model, "--batch-size", options.batch_size, "--steps", steps]
    flags += ["--peer-dtype", options.peer_dtype, "--micro-batches", *micro_batches]
    return run("benchmarks.preference", *flags, "--as-peer", env=SAME_ALLOCATOR)


def main(options, scratch):
    data = workloads.write(scratch / "pairs.jsonl", pairs(options.data))
    size = fastest(peer(options, 3, options.micro_batches).json, "examples")
    ours, theirs = Side("doran train", "examples"), Side(f"TRL with PEFT's DoRA, micro-batch {size}", "examples")
    for _ in range(options.rounds):
        flags = ["--model", options.model, "--data.train", data, "--batch-size", options.batch_size]
        finished, metrics = train(*flags, "--steps", options.steps)
        ours.add(finished, metrics[1:])
        finished = peer(options, options.steps, [size])
        theirs.add(finished, finished.json[size])
    print(ours, theirs, f"  {ours.rate / theirs.rate:.2f}x the pairs a second", sep="\n")


if __name__ == "__main__":
    given = tyro.cli(Options)
    if given.learn:
        learn(given)
    elif given.as_peer:
        print(json.dumps({size: trl_steps(given, size) for size in given.micro_batches}))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(given, Path(folder))
