"""Reports steps to metrics.jsonl and layers.jsonl, TensorBoard and the progress bar."""

import contextlib
import json
import os
import time
from typing import Any

from etils import epath
from tqdm import tqdm

from doran_jax.files import is_remote, json_lines, write_text
from doran_jax.lazy import hidden
from doran_jax.runs.folder import RunFolder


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


class Metrics(contextlib.ExitStack):
    def __init__(self, folder: RunFolder, done: int, steps: int) -> None:
        super().__init__()
        self.steps, self.layers = (
            self.enter_context(contextlib.closing(Journal(path, done))) for path in (folder.metrics, folder.layers)
        )
        self.board = self.enter_context(contextlib.closing(Board(folder.tensorboard, done + 1)))
        bar = tqdm(total=steps, initial=done, desc="Training", unit="step", smoothing=0.1, postfix="compiling")
        self.bar = self.enter_context(bar)

    def report(self, row: dict[str, Any], logged: bool) -> None:
        unit = "tokens" if "tokens" in row else "examples"
        self.bar.set_postfix_str(f"loss {row['loss']:.4f}, {row[unit] / row['seconds']:,.0f} {unit}/s", refresh=False)
        self.bar.update()
        if not logged:
            return
        scalars = {name: row[name] for name in ("loss", "gradient_norm", "learning_rate")}
        self.board.add(row["step"], scalars | {f"{unit}_per_second": row[unit] / row["seconds"]})
        self.steps.add(row)
        if self.steps.file:
            self.board.records.flush()

    def persist(self) -> None:
        """Call before a checkpoint, so that no checkpoint is ahead of its metrics."""
        self.board.records.flush()
        self.steps.persist()
        self.layers.persist()
