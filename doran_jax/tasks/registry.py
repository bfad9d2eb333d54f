"""Chooses the task from the model's config.json."""

import dataclasses
import os
from typing import Any

from doran_jax import defaults
from doran_jax.config import PROJECTIONS, Config, DataConfig
from doran_jax.data.hub_datasets import HUB_PREFIX
from doran_jax.data.images.pixels import crop_size
from doran_jax.data.images.sources import TFDS_PREFIXES
from doran_jax.data.text.dataset import holds_pairs
from doran_jax.errors import UserError, require
from doran_jax.hub.pretrained import Pretrained
from doran_jax.tasks.language import LanguageTask
from doran_jax.tasks.preference import PreferenceTask
from doran_jax.tasks.task import Task
from doran_jax.tasks.vision import PROCESSOR_FILE, VisionTask


def make_task(config: Config, metadata: dict[str, Any] | None = None) -> Task:
    """The task's own `config` is resolved: defaults filled in, paths absolute, and the model's commit pinned."""
    if config.model is None:
        raise UserError("Give --model, or a --config file that sets it.")
    pretrained = Pretrained(config.model, config.revision, config.quantize)
    data = dataclasses.replace(config.data, train=_absolute(config.data.train), eval=_absolute(config.data.eval))
    config = dataclasses.replace(config, model=pretrained.source.name, revision=pretrained.source.commit, data=data)
    arch = pretrained.arch
    if pretrained.family.task == "vision":
        image_size = crop_size(pretrained.source.json(PROCESSOR_FILE)) or arch.image_size
        projections = tuple(name for name in PROJECTIONS if name != "gate" or getattr(arch, "swiglu", False))
        return VisionTask(pretrained, defaults.for_images(config, arch.heads, image_size, projections), metadata)
    on_pairs = _has_pairs(config.data, metadata)
    require(not (on_pairs and data.train_on_prompt), "--data.train-on-prompt does not apply to preference pairs.")
    config = defaults.for_text(config, arch.width, arch.heads, on_pairs)
    return (PreferenceTask if on_pairs else LanguageTask)(pretrained, config, metadata)


def _has_pairs(data: DataConfig, metadata: dict[str, Any] | None) -> bool:
    if metadata:
        return metadata.get("pairs", False)
    if data.train:
        return holds_pairs(data, data.train, "train")
    return data.eval not in (None, "auto") and holds_pairs(data, str(data.eval), "test")


def _absolute(source: str | None) -> str | None:
    """So that a run can be evaluated from any directory."""
    if source is None or source == "auto" or source.startswith(("builtin:", HUB_PREFIX, *TFDS_PREFIXES)):
        return source
    return os.path.abspath(os.path.expanduser(source))
