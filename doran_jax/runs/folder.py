"""The run folder: its files, and its format."""

import importlib.metadata
from typing import Any

from doran_jax.errors import require
from doran_jax.files import absolute_path, json_lines, read_json, read_versioned, write_json, write_text
from doran_jax.training import checkpoints

FORMAT = 2
PACKAGES = ("jax", "flax", "optax", "orbax-checkpoint", "transformers", "doran-jax")


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = absolute_path(path)
        self.record = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.layers = self.path / "layers.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.reference = self.path / "reference"
        self.tuning = self.path / "tuning"
        self.results = self.path / "results.json"
        self.predictions = self.path / "predictions.jsonl"
        self.earlier = self.path / "earlier"

    def read_record(self) -> dict[str, Any]:
        require(self.record.exists(), f"{self.path} is not a run folder.")
        return read_versioned(self.record, "config", FORMAT, f"a run's record, so {self.path} is not a run folder")

    def write_record(self, record: dict[str, Any]) -> None:
        installed = {d.name: d.version for name in PACKAGES for d in importlib.metadata.distributions(name=name)}
        write_json(self.record, {"format": FORMAT, "versions": installed} | record)

    def started_record(self) -> dict[str, Any] | None:
        """None for a folder in which a run may start afresh: one with no checkpoint and no results."""
        if self.record.exists():
            record = self.read_record()
            return record if checkpoints.latest_step(self.checkpoints) or self.final_results() else None
        for path in (self.results, self.metrics, self.layers, self.checkpoints, self.predictions):
            require(
                not path.exists(), f"{self.path} holds a {path.name} that is not a run's. Choose another --workdir."
            )
        return None

    def require_writable(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_text(self.path / ".writable", "")
        (self.path / ".writable").unlink(missing_ok=True)

    def final_results(self) -> dict[str, Any] | None:
        """Training's own evaluation, whatever else has been evaluated before or since."""
        paths = [self.earlier / str(number) / self.results.name for number in self._earlier_numbers()]
        every = (read_json(path) for path in [*paths, self.results] if path.exists())
        return next((results for results in every if self._is_trainings(results)), None)

    def write_evaluation(self, results: dict[str, Any], predictions: list[dict[str, Any]]) -> None:
        """A different evaluation is first kept under `earlier/N`, so that none is lost."""
        previous = read_json(self.results) if self.results.exists() else results
        if previous != results and not previous.get("unfinished"):
            if results.get("unfinished") and results["settings"] == previous["settings"]:
                return
            earlier = self.earlier / str(max(self._earlier_numbers(), default=0) + 1)
            earlier.mkdir(parents=True)
            for path in (self.predictions, self.results):
                if path.exists():  # Copied, since a bucket has no empty folder to rename a file into.
                    write_text(earlier / path.name, path.read_text())
        write_text(self.predictions, json_lines(predictions))
        write_json(self.results, results)

    def _is_trainings(self, results: dict[str, Any]) -> bool:
        settings = results["settings"]
        if "command" in settings:
            return settings["command"] == "train" and not results.get("unfinished")
        # Format 1 did not note the command, so its results count if they are what training would have scored.
        record = self.read_record()
        return settings["step"] == record["steps"] and settings["data"] == scored_data(record["config"]["data"])

    def _earlier_numbers(self) -> list[int]:
        return sorted(int(p.name) for p in self.earlier.iterdir() if p.name.isdigit()) if self.earlier.exists() else []


def scored_data(settings: dict[str, Any]) -> str | None:
    """How results.json names the held-out data of these `data` settings."""
    return f"validation part of {settings['train']}" if settings["validate"] else settings["eval"]
