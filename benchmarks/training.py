"""One training workload through `doran train` and through PEFT, in turns."""

import itertools
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import SAME_ALLOCATOR, Side, fastest, run, train


@dataclass(frozen=True)
class Workload:
    model: str | Path
    data: Path
    batch_size: int = 32
    rank: int = 32
    dropout: float = 0.05
    targets: tuple[str, ...] = ("q", "v")
    max_length: int = 512
    train_on_prompt: bool = True
    micro_batches: tuple[int, ...] = (2, 4, 8)
    """What the peer may choose from."""
    unit: str = "tokens"
    dtype: str = "bfloat16"
    peer_dtype: str | None = None
    quantize: str | None = None

    def flags(self):
        return [
            *("--model", self.model, "--data.train", self.data, "--batch-size", self.batch_size),
            *("--dtype", self.dtype, "--quantize", self.quantize),
            *("--adapter.rank", self.rank, "--adapter.dropout", self.dropout, "--adapter.targets", *self.targets),
            *("--data.max-length", self.max_length, *["--data.train-on-prompt"] * self.train_on_prompt),
        ]

    def peer(self, steps, micro_batches, *overrides):
        flags = [str(flag).replace("adapter.", "").replace("data.train-", "train-") for flag in self.flags()]
        flags = [flag.replace("--data.train", "--data").replace("--data.", "--") for flag in flags]
        options = ["--steps", steps, "--micro-batches", *micro_batches, "--dtype", self.peer_dtype or self.dtype]
        options += overrides
        return run("benchmarks.peer", *flags, *options, env=SAME_ALLOCATOR)


def best_micro_batch(workload):
    sizes = workload.micro_batches
    return int(fastest(workload.peer(3, sizes).json, workload.unit)) if len(sizes) > 1 else sizes[0]


def first_step(workload, rounds):
    """Seconds from the command to the end of step 1, with nothing compiled beforehand."""
    ours, peer = [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            start, cache = time.time(), {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
            run("doran_jax", "train", *workload.flags(), "--steps", 1, "--workdir", folder, env=cache)
            ours.append(Path(folder, "metrics.jsonl").stat().st_mtime - start)
        start = time.time()
        peer.append(workload.peer(1, workload.micro_batches[:1]).json["first_step_ended"] - start)
    ours, peer = statistics.median(ours), statistics.median(peer)
    print(f"  step 1 ends after {ours:.1f} s, and PEFT's after {peer:.1f} s: {ours / peer:.2f}x the wait", flush=True)


def one_long_row(workload, with_long_row, steps):
    """The median step on short rows, and on the same rows with a long one among them."""
    seconds = []
    for data in (workload.data, with_long_row):
        metrics = train(*workload.flags(), "--data.train", data, "--steps", steps)[1]
        seconds.append(statistics.median(row["seconds"] for row in metrics[1:]))
    print(f"  a step takes {seconds[0]:.2f} s, and {seconds[1] / seconds[0]:.2f}x that with one long row", flush=True)


def against_16_bits(workload, steps, rounds):
    """Our speed on a quantized base, beside ours without."""
    sides = {kind: Side(f"doran train --quantize {kind}", workload.unit) for kind in (None, workload.quantize)}
    for _, kind in itertools.product(range(rounds), sides):
        finished, metrics = train(*workload.flags(), "--quantize", kind, "--steps", steps)
        sides[kind].add(finished, metrics[1:])
    print(*sides.values(), f"  {sides[workload.quantize].rate / sides[None].rate:.2f}x the speed", sep="\n", flush=True)


def compare(workload, steps, rounds, ceiling, try_compile=False, other_recipes=False):
    """Each side's first step compiles or warms up, and is left out."""
    unit, options, size = workload.unit, [], best_micro_batch(workload)

    def peer_side(name, size, *overrides, steps=steps):
        finished = workload.peer(steps, [size], *overrides)
        return Side(name, unit).add(finished, finished.json[str(size)])

    others = []
    if try_compile:
        others.append(peer_side("PEFT with torch.compile", size, "--compile"))
        options = ["--compile"] * (others[0].rate > peer_side("", size).rate)
    ours, peer = Side("doran train", unit), Side(f"PEFT DoRA, micro-batch {size} {' '.join(options)}", unit)
    for _ in range(rounds):
        finished, metrics = train(*workload.flags(), "--steps", steps)
        ours.add(finished, metrics[1:])
        finished = workload.peer(steps, [size], *options)
        peer.add(finished, finished.json[str(size)])
    if other_recipes:
        others.append(peer_side("PEFT, dropout 0", size, "--dropout", 0, steps=3))
        others.append(peer_side("PEFT, unsorted micro-batches of 16", 16, "--no-sort", steps=2))

    plan = run("doran_jax", "plan", *workload.flags(), "--json").json
    per_unit = ours.total("computed_tokens") / ours.total(unit) if unit == "tokens" else plan["micro_batch"]["length"]
    flops = 4 * plan["base_parameters"] * per_unit * ours.rate
    summary = f"  {ours.rate / peer.rate:.2f}x the speed in {ours.peak_bytes / peer.peak_bytes:.2f}x the memory"
    summary += f"; {flops / 1e9:,.0f} GFLOP/s, {flops / ceiling:.0%} of the matmul ceiling"
    if unit == "tokens":
        packing = peer.total("computed_tokens") / ours.total("computed_tokens")
        summary += f"; packing gives {packing:.2f}x and the step {ours.rate / peer.rate / packing:.2f}x"
    print(ours, peer, *others, summary, sep="\n", flush=True)
