"""The LLaMA-7B shape and ViT-B/16 with random weights, beside PEFT, on one GPU, with no network and in ten minutes.

python -m benchmarks.gpu [--out FILE] [--tiny]. It needs CUDA builds of JAX and PyTorch, and 15 GB of scratch space.
"""

import contextlib
import importlib.metadata
import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmarks import workloads
from benchmarks.measure import ROOT
from doran_jax.files import read_json, write_json

TARGETS = ("q", "v")
TINY_VIT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
}


@dataclass(frozen=True)
class Options:
    out: Path = Path("gpu-report.json")
    """Rewritten after each stage. It holds versions, the device's kind, figures, and the end of any error."""
    seconds: int = 570
    """A stage that is still running after this long is stopped, and the rest are skipped."""
    tiny: bool = False
    """Small models, to try the script itself."""


def stage():
    """In a process of its own: runs a module as a script, then prints the device's peak memory. A CPU reports none."""
    sys.argv = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr if sys.argv[0] == "doran_jax" else sys.stdout):
        runpy.run_module(sys.argv[0], run_name="__main__")
    if sys.argv[0] == "benchmarks.peer":
        import torch

        device = {"device_peak_bytes": torch.cuda.max_memory_allocated() or None}
    else:
        import jax

        memory = jax.devices()[0].memory_stats() or {}
        device = {"device": jax.devices()[0].device_kind, "device_peak_bytes": memory.get("peak_bytes_in_use")}
    print(json.dumps(device))


def run_stage(seconds, *arguments):
    command = [sys.executable, "-c", "from benchmarks.gpu import stage; stage()", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=seconds)
    if finished.returncode:
        raise RuntimeError(finished.stderr[-2000:])
    *printed, device = finished.stdout.splitlines()
    return json.loads(device) | ({"result": json.loads(printed[-1])} if printed else {})


def rate(steps, unit):
    return statistics.median(step[unit] / step["seconds"] for step in steps)


@dataclass(frozen=True)
class Case:
    model: Path
    data: Path
    batch_size: int
    rank: int
    dropout: float
    unit: str
    steps: int
    peer_micro_batches: tuple[int, ...]

    def ours(self, seconds):
        run = self.model.with_suffix(".run")
        flags = ["--model", self.model, "--data.train", self.data, "--data.eval", "None", "--workdir", run]
        flags += ["--adapter.rank", self.rank, "--adapter.dropout", self.dropout, *self._shared_flags("--data.")]
        figures = run_stage(seconds, "doran_jax", "train", *flags, "--adapter.targets", *TARGETS)
        first, *steps = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return figures | {
            f"{self.unit}_per_second": rate(steps, self.unit),
            "first_step_seconds": first["seconds"],
            "micro_batch": read_json(run / "config.json")["micro_batch"],
        }

    def peer(self, seconds):
        flags = ["--model", self.model, "--data", self.data, "--rank", self.rank, "--dropout", self.dropout]
        flags += ["--targets", *TARGETS, "--micro-batches", *self.peer_micro_batches, *self._shared_flags("--")]
        figures = run_stage(seconds, "benchmarks.peer", *flags)
        rates = {size: rate(steps, self.unit) for size, steps in figures.pop("result").items()}
        return figures | {f"{self.unit}_per_second": max(rates.values()), "by_micro_batch": rates}

    def _shared_flags(self, prefix):
        return (
            "--batch-size",
            self.batch_size,
            "--steps",
            self.steps,
            f"{prefix}max-length",
            512,
            f"{prefix}train-on-prompt",
        )


def stages(scratch, tiny):
    """Each stage's name and its function of the seconds left, the most wanted first."""
    shape = workloads.llama_shape(64, 128, 2, 4) if tiny else workloads.LLAMA_7B
    steps = 3 if tiny else 10
    rows = workloads.write(scratch / "rows.jsonl", workloads.commonsense_rows(None, "train", 1000))
    llama = Case(workloads.random_model(scratch / "llama", shape), rows, 32, 32, 0.05, "tokens", steps, (8, 16))
    yield "LLaMA", llama.ours
    yield "LLaMA in PEFT", llama.peer
    yield "matmul ceiling", lambda seconds: run_stage(seconds, "benchmarks.step", "ceiling")
    small = workloads.llama_shape(64, 128, 2, 4) if tiny else workloads.llama_shape(1024, 2816, 2, 8)
    flags = "--model", workloads.random_model(scratch / "small", small), "--data.train", rows, "--batch-size", 4
    yield "errors of loss and gradient", lambda seconds: run_stage(seconds, "benchmarks.step", "check", *flags)
    model = workloads.random_model(scratch / "vit", {"model_type": "vit"} | (TINY_VIT if tiny else {}))
    vit = Case(model, workloads.noise_images(scratch / "images", 64 * steps), 64, 8, 0, "examples", steps, (64,))
    yield "ViT", vit.ours
    yield "ViT in PEFT", vit.peer


def main(options, scratch):
    import jax

    jax.config.update("jax_platforms", "cpu")  # This process must leave the GPU's memory to those that it times.
    deadline = time.monotonic() + options.seconds
    report = {"versions": {name: importlib.metadata.version(name) for name in ("jax", "torch", "peft")}}
    for name, function in stages(scratch, options.tiny):
        try:
            report[name] = function(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            report[name] = {"error": "Out of time."}
        except RuntimeError as error:
            report[name] = {"error": str(error)}
        print(f"{name}: {report[name]}", flush=True)
        write_json(options.out, report)
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(tyro.cli(Options), Path(folder))
