"""Evaluating into a folder, in a way that a crash cannot cost the loss, nor a kill the work done."""

import dataclasses
import hashlib
import io
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from doran_jax.files import write_bytes
from doran_jax.runs.folder import RunFolder, scored_data
from doran_jax.runs.loading import Run
from doran_jax.tasks.resumable import Resumable
from doran_jax.tasks.task import Evaluation
from doran_jax.training.checksum import checksum, digest
from doran_jax.training.cluster import is_leader


def evaluate_into(folder: RunFolder, run: Run, held_out: Any, command: str) -> Evaluation:
    """Its `results` are the contents of results.json: the scores, and what was scored."""
    config = run.task.config
    settings = {
        "command": command,
        "model": config.model,
        "step": run.step,
        "data": scored_data(dataclasses.asdict(config.data)),
        "dtype": config.dtype,
        "quantize": config.quantize,
        "seed": config.seed,
    }
    about: dict[str, Any] = {"settings": settings | dataclasses.asdict(config.eval)}
    if run.chosen_on:
        reported = set(run.task.row_digests(held_out))
        about["step_chosen_on_this_data"] = 2 * len(reported & run.chosen_on) > min(len(reported), len(run.chosen_on))
    weights = [
        run.task.pretrained.fingerprint,
        config.dtype,
        config.quantize,
        repr(run.adapter_config),
        checksum(run.adapter),
    ]
    saved = _Saved(folder, digest([*weights, run.task.metadata]), about)
    evaluation = run.evaluate(held_out, saved)
    results = saved.write(evaluation.results, evaluation.predictions)
    if is_leader():
        saved.parts.rmtree(missing_ok=True)
    caveat = "\nThis step was chosen on this data, so the scores are optimistic."
    summary = evaluation.summary + caveat * about.get("step_chosen_on_this_data", False)
    return Evaluation(results, evaluation.predictions, summary)


class _Saved(Resumable):
    def __init__(self, folder: RunFolder, weights: str, about: dict[str, Any]) -> None:
        self.folder, self.about = folder, about
        self.parts = folder.path / f"evaluating-{weights}"

    def once(self, inputs: Sequence[Any], compute: Callable[[], np.ndarray]) -> np.ndarray:
        key = hashlib.sha256()
        for array in map(np.asarray, inputs):
            key.update(f"{array.shape}".encode() + array.tobytes())
        path = self.parts / f"{key.hexdigest()[:32]}.npy"
        if path.exists():  # Hosts agree on this: the leader writes only after all have looked, and computed with it.
            return np.load(io.BytesIO(path.read_bytes()))
        result = compute()
        if is_leader():
            np.save(contents := io.BytesIO(), result)
            self.parts.mkdir(exist_ok=True)
            write_bytes(path, contents.getvalue())
        return result

    def save_results(self, results: dict[str, Any]) -> None:
        self.write(results | {"unfinished": True}, [])

    def write(self, results: dict[str, Any], predictions: list[dict[str, Any]]) -> dict[str, Any]:
        results = json.loads(json.dumps(results | self.about))
        if is_leader():
            self.folder.write_evaluation(results, predictions)
        return results
