"""Chooses the task from the model's config.json."""

import dataclasses
from typing import Any

from doran_jax.config import Config
from doran_jax.data.sources import absolute
from doran_jax.errors import UserError
from doran_jax.hub.pretrained import Pretrained
from doran_jax.tasks.language import LanguageTask
from doran_jax.tasks.task import Task
from doran_jax.tasks.vision import VisionTask

TASKS: dict[str, type[Task]] = {"language": LanguageTask, "vision": VisionTask}


def make_task(config: Config, facts: dict[str, Any] | None = None) -> Task:
    """The task's own `config` is resolved: defaults filled in, paths absolute, and the model's commit pinned."""
    if config.model is None:
        raise UserError("Give --model, or a --config file that sets it.")
    pretrained = Pretrained(config.model, config.revision)
    data = dataclasses.replace(config.data, train=absolute(config.data.train), eval=absolute(config.data.eval))
    config = dataclasses.replace(config, model=pretrained.source.name, revision=pretrained.source.commit, data=data)
    return TASKS[pretrained.family.task](pretrained, config, facts)
