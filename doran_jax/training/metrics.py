"""Reports steps to metrics.jsonl, TensorBoard and the progress bar."""

import collections
import contextlib
import json
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

from etils import epath
from tqdm import tqdm

from doran_jax.files import absolute_path, is_remote, json_lines, write_text
from doran_jax.lazy import hidden
from doran_jax.training import cluster
from doran_jax.training.hooks import Progress

BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"
"""Without tqdm's own time left, which would count compilation."""


def read_journal(path: epath.Path) -> list[dict[str, Any]]:
    """A last line that a crash cut short has no newline, and is dropped."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Journal:
    """A JSON Lines file of steps. It forgets those after `done`, which are about to be taken again."""

    def __init__(self, path: epath.Path, done: int) -> None:
        self.path, self.rows = path, [row for row in read_journal(path) if done and row["step"] <= done]
        write_text(path, json_lines(self.rows))
        # An object in a bucket cannot be appended to; it is rewritten at each checkpoint.
        self.file = None if is_remote(path) else open(path, "a", encoding="utf-8")  # noqa: SIM115

    def add(self, row: dict[str, Any]) -> None:
        if self.file:
            self.file.write(json_lines([row]))
            self.file.flush()
        else:
            self.rows.append(row)

    def persist(self) -> None:
        if self.file:
            os.fsync(self.file.fileno())
        else:
            write_text(self.path, json_lines(self.rows))

    def close(self) -> None:
        if self.file:
            self.file.close()


class Board:
    """TensorBoard events, written in this thread: tensorboardX's own writer would hang the run on a full disk."""

    def __init__(self, folder: epath.Path, first_step: int) -> None:
        with hidden("torch"):  # Where it is installed, tensorboardX spends a second and 200 MB on it, for a type hint.
            from tensorboardX.proto.event_pb2 import Event
            from tensorboardX.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        self.records, self.event = RecordWriter(f"{folder}/events.out.tfevents.{time.time_ns()}"), Event
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": "START"})  # Hides the steps that are taken again.

    def add(self, step: int, scalars: dict[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": v} for tag, v in scalars.items()]})

    def close(self) -> None:
        self.records.close()

    def _write(self, **fields: Any) -> None:
        self.records.write(self.event(wall_time=time.time(), **fields).SerializeToString())


class Metrics:
    """A progress bar, and `metrics.jsonl` and `tensorboard/` in `folder`. Validations are always written."""

    def __init__(self, folder: str | os.PathLike[str], every: int = 1) -> None:
        self.folder, self.every = absolute_path(folder), every

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if cluster.is_leader():
                self.folder.mkdir(parents=True, exist_ok=True)
                self.journal = Journal(self.folder / "metrics.jsonl", progress.step)
                stack.callback(self.journal.close)
                self.board = Board(self.folder / "tensorboard", progress.step + 1)
                stack.callback(self.board.close)
                # So that no checkpoint is ahead of its metrics.
                progress.before_save += [self.board.records.flush, self.journal.persist]
                self.bar = stack.enter_context(
                    tqdm(None, "Training", progress.steps, initial=progress.step, bar_format=BAR, postfix="compiling")
                )
                self.recent_seconds: collections.deque[float] = collections.deque(maxlen=50)
                self.validated = ""
            yield

    def __call__(self, progress: Progress) -> None:
        if not cluster.is_leader():
            return
        metrics = progress.metrics
        unit = "tokens" if "tokens" in metrics else "examples"
        seconds = metrics["seconds"] - metrics.get("compile_seconds", 0)
        rate = metrics.get(unit, 0) / seconds
        self.recent_seconds.append(seconds)
        left = tqdm.format_interval(statistics.fmean(self.recent_seconds) * (progress.steps - progress.step))
        self.validated = f", validation {metrics['eval_loss']:.4f}" if "eval_loss" in metrics else self.validated
        postfix = f"{left} left, loss {metrics['loss']:.4f}{self.validated}, {rate:,.0f} {unit}/s"
        self.bar.set_postfix_str(postfix, refresh=False)
        self.bar.update()
        if progress.step % self.every == 0 or progress.step == progress.steps or "eval_loss" in metrics:
            self.board.add(progress.step, metrics | {f"{unit}_per_second": rate})
            self.journal.add({"step": progress.step} | metrics)
            if self.journal.file:
                self.board.records.flush()
