"""Chooses the task from the model's config.json."""

import dataclasses
import os
from typing import Any

from doran_jax.config import Config, resolve
from doran_jax.data.hub_datasets import HUB_PREFIX
from doran_jax.data.images.sources import TFDS_PREFIXES
from doran_jax.errors import UserError
from doran_jax.hub.pretrained import Pretrained
from doran_jax.tasks.language import LanguageTask
from doran_jax.tasks.task import Task
from doran_jax.tasks.vision import VisionTask

TASKS: dict[str, type[Task]] = {"language": LanguageTask, "vision": VisionTask}


def make_task(config: Config, metadata: dict[str, Any] | None = None) -> Task:
    """The task's own `config` is resolved: defaults filled in, paths absolute, and the model's commit pinned."""
    if config.model is None:
        raise UserError("Give --model, or a --config file that sets it.")
    pretrained = Pretrained(config.model, config.revision, config.quantize)
    data = dataclasses.replace(config.data, train=_absolute(config.data.train), eval=_absolute(config.data.eval))
    config = dataclasses.replace(config, model=pretrained.source.name, revision=pretrained.source.commit, data=data)
    arch = pretrained.arch
    config = resolve(config, arch.width, arch.heads, getattr(arch, "image_size", None))
    return TASKS[pretrained.family.task](pretrained, config, metadata)


def _absolute(source: str | None) -> str | None:
    """So that a run can be evaluated from any directory."""
    if source is None or source == "auto" or source.startswith(("builtin:", HUB_PREFIX, *TFDS_PREFIXES)):
        return source
    return os.path.abspath(os.path.expanduser(source))
