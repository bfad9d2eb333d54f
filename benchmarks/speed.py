"""Times this project beside PEFT and transformers: python -m benchmarks.speed --help"""

import dataclasses
import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import tyro

from benchmarks import inference, training, workloads
from benchmarks.measure import first_output, run, train
from benchmarks.training import Workload
from doran_jax.config import PROJECTIONS

Case = Literal[
    "mixture", "long", "vision", "evaluate", "generate", "overhead",
    "response-only", "seven-targets", "rank-8", "rank-128", "wide", "waiting", "first-step", "one-long-row",
    "nf4", "gemma3", "smollm3", "phi3", "qwen3_5",
]  # fmt: skip
DEFAULT_ADAPTER = {"targets": PROJECTIONS, "rank": 8, "dropout": 0}


@dataclass(frozen=True)
class Options:
    """Times this project beside PEFT and transformers, alternating the two."""

    cases: tuple[Case, ...] = get_args(Case)
    commonsense: Path | None = None
    """A folder of <task>/{train,test}.json. Without it, rows of the same shape are made up."""
    images: Path | None = None
    """An image folder or list. Without it, JPEGs of noise are made."""
    model: str = "HuggingFaceTB/SmolLM2-135M"
    vision_model: str = "google/vit-base-patch16-224-in21k"
    dtype: str = "bfloat16"
    """Of both sides in training."""
    peer_dtype: str | None = None
    """Where the peer's best is another: on a CPU with no bfloat16 instructions, float32."""
    batch_size: int = 32
    """Of the cases with short rows of text."""
    micro_batches: tuple[int, ...] = (2, 4, 8)
    """What the peer may choose from in those cases."""
    steps: int = 9
    """Enough that the median is not moved by the step that compiles a half-filled micro-batch."""
    rounds: int = 2
    """For each case of the table of targets. The cases that vary the mixture get one."""
    try_compile: bool = False
    """Also try torch.compile, and let the peer use it if it is faster. Compiling takes minutes."""


class Benchmark:
    def __init__(self, options, scratch):
        self.options, self.scratch = options, scratch
        self.types = {"dtype": options.dtype, "peer_dtype": options.peer_dtype}
        sizes = {"batch_size": options.batch_size, "micro_batches": options.micro_batches}
        self.mixture = Workload(options.model, self.rows("train", 2000), **sizes, **self.types)

    def rows(self, split, count):
        rows = workloads.commonsense_rows(self.options.commonsense, split, count)
        return workloads.write(self.scratch / f"{split}-{count}.jsonl", rows)

    def workload(self, case):
        options, like = self.options, functools.partial(dataclasses.replace, self.mixture)
        if case == "long":
            data = workloads.write(self.scratch / "long.jsonl", workloads.long_rows(40, 2048))
            return like(data=data, batch_size=2, max_length=2048, micro_batches=(1, 2))
        if case == "vision":
            images = (
                options.images.resolve() if options.images else workloads.noise_images(self.scratch / "images", 160)
            )
            return Workload(options.vision_model, images, rank=8, dropout=0, unit="examples", **self.types)
        if case in workloads.RANDOM_MODELS:
            model = workloads.random_model(self.scratch / case, workloads.RANDOM_MODELS[case])
            data = workloads.write(self.scratch / "made-up.jsonl", workloads.commonsense_rows(None, "", 500))
            return like(model=model, data=data, **({} if case == "wide" else DEFAULT_ADAPTER))
        if case == "nf4":
            return like(quantize="nf4", **DEFAULT_ADAPTER)
        like = functools.partial(like, micro_batches=(self.mixture_micro_batch,))
        return {
            "mixture": like(),
            "response-only": like(train_on_prompt=False),
            "seven-targets": like(targets=PROJECTIONS),
            "rank-8": like(rank=8),
            "rank-128": like(rank=128),
        }[case]

    @functools.cached_property
    def mixture_micro_batch(self):
        """The peer's fastest, found once for all the cases that share the mixture's rows and model."""
        return training.best_micro_batch(self.mixture)

    @functools.cached_property
    def tuned(self):
        """A run trained just enough to answer in the benchmark's format and stop."""
        flags = ["--batch-size", 4, "--steps", 25, "--optim.learning-rate", 3e-3, "--workdir", self.scratch / "tuned"]
        run("doran_jax", "train", "--model", self.options.model, "--data.train", self.mixture.data, *flags)
        return self.scratch / "tuned"

    def export(self, kind):
        out = Path(tempfile.mkdtemp(dir=self.scratch))
        return run("doran_jax", "export", "--run", self.tuned, "--format", kind, "--out", out), out

    def waiting(self):
        """What surrounds the step, each as a whole command."""
        cache = {"JAX_COMPILATION_CACHE_DIR": str(self.scratch / "cache")}
        one_step, one_token = [*self.mixture.flags(), "--steps", 1], ["--prompt", "Why?", "--max-new-tokens", 1]
        commands = {
            "doran --help": lambda: run("doran_jax", "--help"),
            "doran train --help": lambda: run("doran_jax", "train", "--help"),
            "train one step, cold cache": lambda: train(*one_step, env=cache)[0],
            "train one step, warm cache": lambda: train(*one_step, env=cache)[0],
            "plan with 170,000 rows": lambda: run(
                "doran_jax", "plan", *self.mixture.flags(), "--data.train", self.rows("train", 170_000)
            ),
            "export to PEFT": lambda: self.export("peft")[0],
            "export merged": lambda: self.export("merged")[0],
            "generate one token, cold cache": lambda: run(
                "doran_jax", "generate", "--run", self.tuned, *one_token, env=cache
            ),
            "generate one token, warm cache": lambda: run(
                "doran_jax", "generate", "--run", self.tuned, *one_token, env=cache
            ),
        }
        for start in ("cold", "warm"):
            seconds = first_output("doran_jax", "chat", "--run", self.tuned, line="Why?", env=cache)
            print(f"  {f'chat, to its first token, {start} cache':<42}{seconds:>7.2f} s", flush=True)
        for name, command in commands.items():
            finished = command()
            print(f"  {name:<42}{finished.seconds:>7.2f} s, {finished.peak_bytes / 2**30:.2f} GiB resident", flush=True)

    def run(self):
        options, ceiling = self.options, run("benchmarks.step", "ceiling").json
        print(f"Matmul ceiling: {ceiling / 1e9:,.0f} GFLOP/s")
        for case in options.cases:
            print(case, flush=True)
            if case == "evaluate":
                inference.compare(case, self.export("merged")[1], self.rows("test", 256), options.rounds)
            elif case == "generate":
                inference.compare(case, options.model, self.rows("test", 64), options.rounds)
            elif case == "overhead":
                ratio = run("benchmarks.step", "overhead", *self.mixture.flags()).json
                print("  DoRAN's step takes {median:.3f}x LoRA's ({least:.3f} to {most:.3f})".format(**ratio))
            elif case == "first-step":
                training.first_step(self.mixture, options.rounds)
            elif case == "one-long-row":
                rows = workloads.long_rows(3000, 24)
                short = workloads.write(self.scratch / "short.jsonl", rows)
                mixed = workloads.write(self.scratch / "mixed.jsonl", rows[1:] + workloads.long_rows(1, 2048))
                workload = dataclasses.replace(self.mixture, data=short, max_length=2048)
                training.one_long_row(workload, mixed, options.steps)
            elif case == "waiting":
                self.waiting()
            else:
                rounds = options.rounds if case in ("mixture", "long", "vision") else 1
                settings = options.steps, rounds, ceiling, options.try_compile
                training.compare(self.workload(case), *settings, other_recipes=case == "mixture")
                if case == "nf4":
                    training.against_16_bits(self.workload(case), options.steps, rounds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Benchmark(tyro.cli(Options), Path(scratch)).run()
