"""Running one side of a comparison in a process of its own, and summarising what it took."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parent.parent
SAME_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}
"""What our trainer sets for itself. The peer gets it too."""


@dataclass
class Finished:
    output: str
    seconds: float
    peak_bytes: int

    @property
    def json(self):
        return json.loads(self.output)


def run(module, *arguments, env=None):
    command, start = [sys.executable, "-m", module, *map(str, arguments)], time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors, cwd=ROOT, env=os.environ | (env or {}))
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{' '.join(command)} failed:\n{errors.read()[-3000:]}")
        return Finished(output.read(), time.perf_counter() - start, usage.ru_maxrss * 1024)


def first_output(module, *arguments, line, env=None):
    """Seconds until a command that is given `line` writes its first byte."""
    command, start = [sys.executable, "-m", module, *map(str, arguments)], time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, cwd=ROOT, env=os.environ | (env or {})) as process:
        process.stdin.write(f"{line}\n".encode())
        process.stdin.close()
        assert process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def train(*flags, env=None):
    """`doran train` in a scratch folder: the finished process, and its metrics."""
    with tempfile.TemporaryDirectory() as folder:
        finished = run("doran_jax", "train", *flags, "--data.eval", "None", "--workdir", folder, env=env)
        return finished, [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@dataclass
class Side:
    """Timed pieces of work, each with `seconds` and a count of `unit`."""

    name: str
    unit: str
    pieces: list = field(default_factory=list)
    peak_bytes: int = 0

    def add(self, finished, pieces):
        self.pieces += pieces
        self.peak_bytes = max(self.peak_bytes, finished.peak_bytes)
        return self

    @property
    def rates(self):
        return [piece[self.unit] / piece["seconds"] for piece in self.pieces]

    @property
    def rate(self):
        return statistics.median(self.rates)

    def total(self, key):
        return sum(piece[key] for piece in self.pieces)

    def __str__(self):
        spread = f"({min(self.rates):,.1f} to {max(self.rates):,.1f}, n={len(self.rates)})"
        return f"  {self.name:<42}{self.rate:>9,.1f} {self.unit}/s {spread}, {self.peak_bytes / 2**30:.2f} GiB resident"


def fastest(by_setting, unit):
    return max(by_setting, key=lambda setting: Side("", unit, by_setting[setting]).rate)
