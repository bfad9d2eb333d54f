"""The run folder: its files, and its format."""

import dataclasses
import importlib.metadata
import json
import os
from typing import Any

from etils import epath

from doran_jax.config import Config
from doran_jax.errors import require
from doran_jax.files import is_remote, json_lines, read_json, read_versioned, write_json, write_text
from doran_jax.tasks.task import Evaluation

FORMAT = 1
PACKAGES = ("jax", "flax", "optax", "orbax-checkpoint", "transformers", "doran-jax")


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))
        self.record, self.results = self.path / "config.json", self.path / "results.json"
        self.metrics, self.checkpoints = self.path / "metrics.jsonl", self.path / "checkpoints"
        self.predictions, self.tensorboard = self.path / "predictions.jsonl", self.path / "tensorboard"
        self.layers, self.earlier = self.path / "layers.jsonl", self.path / "earlier"

    def read_record(self) -> dict[str, Any]:
        require(self.record.exists(), f"{self.path} is not a run folder.")
        return read_versioned(self.record, "config", FORMAT, f"a run's record, so {self.path} is not a run folder")

    def write_record(self, record: dict[str, Any]) -> None:
        installed = {d.name: d.version for name in PACKAGES for d in importlib.metadata.distributions(name=name)}
        write_json(self.record, {"format": FORMAT, "versions": installed} | record)

    def stored_record(self) -> dict[str, Any] | None:
        """None for a folder in which a run may start afresh."""
        if self.record.exists():
            return self.read_record()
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
        """The first evaluation of the last step: training's own, whatever else has been evaluated before or since."""
        paths = [self.earlier / str(number) / self.results.name for number in self._earlier_numbers()]
        every = (read_json(path) for path in [*paths, self.results] if path.exists())
        return next((own for own in every if own["settings"]["step"] == self.read_record()["steps"]), None)

    def write_evaluation(self, results: dict[str, Any], predictions: list[dict[str, Any]]) -> None:
        """A different evaluation is first moved to `earlier/N`, so that none is lost."""
        if self.results.exists() and read_json(self.results) != results:
            earlier = self.earlier / str(max(self._earlier_numbers(), default=0) + 1)
            earlier.mkdir(parents=True)
            for path in (self.predictions, self.results):
                if path.exists():
                    path.rename(earlier / path.name)
        write_text(self.predictions, json_lines(predictions))
        write_json(self.results, results)

    def _earlier_numbers(self) -> list[int]:
        return sorted(int(p.name) for p in self.earlier.iterdir() if p.name.isdigit()) if self.earlier.exists() else []


def results_of(evaluation: Evaluation, config: Config, step: int | None) -> dict[str, Any]:
    """The contents of results.json: the scores, and what was scored."""
    data = f"validation part of {config.data.train}" if config.data.validate else config.data.eval
    settings = {"model": config.model, "step": step, "data": data, "dtype": config.dtype, "seed": config.seed}
    return json.loads(json.dumps(evaluation.results | {"settings": settings | dataclasses.asdict(config.eval)}))
