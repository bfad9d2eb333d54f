"""What makes a run the same run, and a model the same model."""

import dataclasses
import json
from typing import Any

from doran_jax.config import INCIDENTAL, is_among
from doran_jax.tasks.task import Task

RECORDED_ONLY = ("versions", "defaulted", "micro_batch", "longer_micro_batches", "parameters")
FREE_SETTINGS = (*INCIDENTAL, "eval", "data.eval", "model", "revision", "data.train")
"""What a resumed run may do differently. Files may move, since their contents are compared instead."""


def model_identity(task: Task) -> dict[str, Any]:
    return {"architecture": dataclasses.asdict(task.pretrained.arch), "weights": task.pretrained.fingerprint}


def differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """A setting that an older release did not store is not a difference."""

    def flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        nested = [flat(v, f"{prefix}{k}.") if isinstance(v, dict) else {prefix + k: v} for k, v in record.items()]
        return {key: value for part in nested for key, value in part.items()}

    old, new = flat(stored), flat(json.loads(json.dumps(current)))
    free = (*RECORDED_ONLY, *(f"config.{name}" for name in FREE_SETTINGS))
    return [
        f"  {key.removeprefix('config.')}: was {old[key]!r}, is now {new[key]!r}"
        for key in old
        if key in new and old[key] != new[key] and not is_among(key, free)
    ]
