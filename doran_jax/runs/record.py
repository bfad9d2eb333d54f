"""A run's record: its resolved settings, and whether a stored one describes the same run."""

import dataclasses
from typing import Any

from doran_jax import defaults
from doran_jax.config import Config
from doran_jax.errors import require
from doran_jax.hub.merged import NEEDS_FLOAT32
from doran_jax.hub.untrained import untrained_tokens
from doran_jax.runs import warm_start
from doran_jax.runs.batching import total_steps
from doran_jax.runs.folder import RunFolder
from doran_jax.runs.identity import differences, model_identity
from doran_jax.runs.layout import Layout
from doran_jax.tasks.language import LanguageTask
from doran_jax.tasks.registry import make_task
from doran_jax.tasks.task import Task
from doran_jax.tasks.training_data import TrainingData


def settings_to_train(config: Config) -> Config:
    """With what `--init-from` gives."""
    given = warm_start.inherit(config)
    require(given.model and given.data.train, "Give --model and --data.train, or a --config that sets them.")
    return given


def resolved_task(config: Config, stored: dict[str, Any] | None) -> Task:
    """A run that has started keeps the defaults, the model's commit and the template that it started with."""
    metadata = None
    if stored:
        earlier = Config.from_dict(stored["config"])
        if earlier.model == config.model:
            config = config.with_defaults(revision=earlier.revision)  # The hub's branch may have moved.
        config = with_defaults_of_its_format(config, stored)
        given, used = config.flat(), earlier.flat()
        defaulted = [*stored.get("defaulted", []), "adapter.targets", "batch_size"]  # These were not always listed.
        config = config.with_settings({name: used[name] for name in defaulted if given[name] is None})
        metadata = stored["facts"]
    task = make_task(config, metadata)
    require(
        config.dtype == "float32" or not task.pretrained.config.get(NEEDS_FLOAT32),
        f"{config.model} holds an update that bfloat16 would round away. Give --dtype float32, or --init-from its run.",
    )
    task.check_training_source()
    if isinstance(task, LanguageTask) and config.adapter.tokens is None:
        tokens = () if stored else untrained_tokens(task.pretrained, task.encoder.template_tokens)
        task.config = task.config.with_settings({"adapter.tokens": tokens})
    return task


def record_of(given: Config, layout: Layout, data: TrainingData) -> dict[str, Any]:
    task, resolved = layout.task, layout.task.config.flat()
    defaulted = [name for name, value in given.flat().items() if value is None and resolved[name] is not None]
    return {
        "config": dataclasses.asdict(task.config),
        "defaulted": [name for name in defaulted if name != "revision"],
        "steps": total_steps(task, data),
        "parameters": layout.parameter_counts,
        "facts": task.metadata,
        "model": model_identity(task),
        "data": {"examples": len(data), "contents": data.fingerprint()},
    }


def require_same_run(folder: RunFolder, stored: dict[str, Any], record: dict[str, Any]) -> None:
    stored["config"].setdefault("quantize", None)
    stored["config"]["optim"].setdefault("tau_rate_factor", 1.0)
    settings = stored["config"]["data"]
    if settings["template"] is None and record["config"]["data"]["template"] == stored["facts"].get("template"):
        settings["template"] = stored["facts"].get("template")  # Naming the default changes nothing.
    changed = "\n".join(differences(stored, record))
    advice = "Choose another --workdir"
    if record["steps"] > stored["steps"]:
        advice += f", and to train this run further, add --init-from {folder.path}"
    require(not changed, f"{folder.path} holds a different run:\n{changed}\n{advice}.")


def with_defaults_of_its_format(config: Config, stored: dict[str, Any]) -> Config:
    return defaults.of_format_1(config, "template" in stored["facts"]) if stored["format"] == 1 else config
