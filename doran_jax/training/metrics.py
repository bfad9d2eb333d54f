"""Reports steps to metrics.jsonl, TensorBoard and the progress bar."""

import contextlib
import json
import os
from typing import Any

from tqdm import tqdm

from doran_jax.files import is_remote, json_lines, write_text
from doran_jax.training.folder import RunFolder


def read_metrics(folder: RunFolder) -> list[dict[str, Any]]:
    """A last line that a crash cut short has no newline, and is dropped."""
    lines = folder.metrics.read_text().split("\n")[:-1] if folder.metrics.exists() else []
    return [json.loads(line) for line in lines]


class Metrics(contextlib.ExitStack):
    def __init__(self, folder: RunFolder, done: int, steps: int) -> None:
        """Forgets the steps after `done`, which are about to be taken again."""
        from tensorboardX import SummaryWriter

        super().__init__()
        self.path, self.rows = folder.metrics, [row for row in read_metrics(folder) if row["step"] <= done]
        write_text(self.path, json_lines(self.rows))
        # An object in a bucket cannot be appended to; it is rewritten at each checkpoint.
        self.file = None if is_remote(self.path) else self.enter_context(open(self.path, "a", encoding="utf-8"))  # noqa: SIM115
        self.board = self.enter_context(SummaryWriter(os.fspath(folder.tensorboard), purge_step=done + 1))
        self.bar = self.enter_context(tqdm(total=steps, initial=done, desc="Training", unit="step", smoothing=0.1))

    def report(self, row: dict[str, Any], logged: bool) -> None:
        unit = "tokens" if "tokens" in row else "examples"
        self.bar.set_postfix_str(f"loss {row['loss']:.4f}, {row[unit] / row['seconds']:,.0f} {unit}/s", refresh=False)
        self.bar.update()
        if not logged:
            return
        if self.file:
            self.file.write(json_lines([row]))
            self.file.flush()
        else:
            self.rows.append(row)
        for name in ("loss", "gradient_norm", "learning_rate"):
            self.board.add_scalar(name, row[name], row["step"])
        self.board.add_scalar(f"{unit}_per_second", row[unit] / row["seconds"], row["step"])

    def persist(self) -> None:
        """Call before a checkpoint, so that no checkpoint is ahead of its metrics."""
        if self.file:
            os.fsync(self.file.fileno())
        else:
            write_text(self.path, json_lines(self.rows))
