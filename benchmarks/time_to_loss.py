"""The time from the command to a fixed held-out loss on Banking77: our defaults, and PEFT's DoRA.

python -m benchmarks.time_to_loss --data DIR. Both sides take the same batches on the same schedule, and validate on the
same rows at the same steps. Ours starts with nothing compiled.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import tyro
from etils import epath

from benchmarks.defaults import text_parts
from benchmarks.measure import ROOT, SAME_ALLOCATOR, run
from benchmarks.workloads import write
from doran_jax.config import PROJECTIONS, OptimConfig
from doran_jax.data.order import steps_per_epoch

BATCH_SIZE = 32
HELD_OUT_ROWS = 80
"""No more than a default run validates on."""


@dataclass(frozen=True)
class Options:
    data: Path
    """As for `benchmarks.defaults`."""
    loss: float = 0.35
    model: str = "HuggingFaceTB/SmolLM2-135M"
    peer_rate: float = 5e-3
    """The best known for DoRA at rank 8 on all seven projections, which are its best targets."""
    peer_micro_batch: int = 16
    peer_dtype: str = "bfloat16"
    as_peer: bool = False
    """Only train PEFT's side, on the two files in `data`, and print the step and the loss that it ends with."""


def ours(options, folder):
    """The first validation that reaches the loss, as its step, its value and the seconds until then."""
    from doran_jax.training.metrics import read_journal  # It imports JAX, which PEFT's timed process must not.

    flags = ["--model", options.model, "--data.train", folder, "--workdir", folder.with_name("run")]
    cold = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder.with_name("cache"))}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "doran_jax", "train", *flags], cwd=ROOT, env=cold, **quiet) as process:
        while process.poll() is None:
            time.sleep(0.2)
            for row in read_journal(epath.Path(folder.with_name("run") / "metrics.jsonl")):
                if row.get("eval_loss", math.inf) <= options.loss:
                    process.kill()
                    return row["step"], row["eval_loss"], time.perf_counter() - start
    sys.exit(f"Our run ended with status {process.returncode}, without reaching {options.loss}.")


def peers(options):
    import torch

    from benchmarks import peer

    training, size = options.data / "train.jsonl", options.peer_micro_batch
    steps = steps_per_epoch(len(training.read_text().splitlines()), BATCH_SIZE)
    settings = {"dtype": options.peer_dtype, "template": "plain", "max_length": 2048}
    job = peer.Job(options.model, training, steps, (size,), BATCH_SIZE, 8, 0, PROJECTIONS, **settings)
    model, backward = peer.text(job, lora_alpha=16)
    held_out = sorted(peer.read_corpus(job, options.data / "test.jsonl"), key=lambda example: len(example.tokens))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0, fused=True)
    warmup = OptimConfig().warmup(steps)
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = options.peer_rate * min(step / warmup, (steps + 1 - step) / (steps - warmup))
        backward(step, size)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % math.ceil(steps / 10) == 0:
            with torch.no_grad():
                loss = float(sum(part for part, _ in peer.micro_losses(model, held_out, size)))
            if loss <= options.loss:
                return step, loss
    sys.exit(f"PEFT ended without reaching {options.loss}.")


def main(options, scratch):
    (folder := scratch / "data").mkdir()
    training, aside = text_parts(options.data)["banking77"]
    write(folder / "train.jsonl", training)
    write(folder / "test.jsonl", aside[:HELD_OUT_ROWS])
    step, loss, seconds = ours(options, folder)
    print(f"doran train: {loss:.3f} at step {step}, after {seconds:.0f} s", flush=True)
    finished = run("benchmarks.time_to_loss", *sys.argv[1:], "--data", folder, "--as-peer", env=SAME_ALLOCATOR)
    step, loss = finished.json
    print(f"PEFT's DoRA: {loss:.3f} at step {step}, after {finished.seconds:.0f} s")
    print(f"Ours takes {seconds / finished.seconds:.2f} of the time.")


if __name__ == "__main__":
    given = tyro.cli(Options)
    if given.as_peer:
        print(list(peers(given)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(given, Path(scratch))
