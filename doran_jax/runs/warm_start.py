"""`--init-from`: a new run that starts from the adapter of a run, or from one of PEFT's."""

import dataclasses
import logging
import os
from typing import Any

import jax
import numpy as np

from doran_jax.config import AdapterConfig, Config, DataConfig
from doran_jax.errors import require
from doran_jax.files import absolute_path
from doran_jax.hub import peft
from doran_jax.hub.source import Source
from doran_jax.runs.folder import RunFolder
from doran_jax.runs.loading import Run, open_model, open_run
from doran_jax.tasks.task import Task
from doran_jax.trees import Tree, by_path, map_by_path

log = logging.getLogger(__name__)
INHERITED = ("method", "rank", "alpha", "targets", "shared", "heads", "hidden", "generator", "tau", "tau_init")
"""The settings that give an adapter's leaves their shapes and their meaning."""


def inherit(config: Config) -> Config:
    """Takes from `config.init_from` the shape of the adapter, and unless they are given, the model and the data."""
    if not config.init_from:
        return config
    source = absolute_path(config.init_from)
    config = dataclasses.replace(config, init_from=os.fspath(source) if source.exists() else config.init_from)
    earlier = _earlier_config(config)
    for name in INHERITED:
        given, needed = getattr(config.adapter, name), getattr(earlier.adapter, name)
        require(
            given in (getattr(AdapterConfig(), name), needed),
            f"--adapter.{name.replace('_', '-')} is {given}, but --init-from has {needed}. Leave it out.",
        )
    adapter = dataclasses.replace(config.adapter, **{name: getattr(earlier.adapter, name) for name in INHERITED})
    config = config.with_defaults(model=earlier.model)
    if not config.data.train:  # More epochs of the same data, read in the same way.
        defaults = vars(DataConfig())
        given = {name: value for name, value in vars(config.data).items() if value != defaults[name]}
        config = config.with_given(data=dataclasses.replace(earlier.data, **given))
    if config.model == earlier.model:
        config = config.with_defaults(revision=earlier.revision, quantize=earlier.quantize)
    return dataclasses.replace(
        config,
        adapter=adapter.with_defaults(tokens=earlier.adapter.tokens or None, detach_norm=earlier.adapter.detach_norm),
        data=config.data.with_defaults(template=earlier.data.template, image_size=earlier.data.image_size),
    )


def warm_started(fresh: Tree, task: Task) -> Tree:
    """`fresh` with the earlier adapter's values. A classifier keeps the classes that the new data also has."""
    earlier = _earlier_run(task.config)
    values, leaves = by_path(earlier.adapter), by_path(fresh)
    require(not (lost := values.keys() - leaves.keys()), f"--adapter.tokens leaves out {sorted(lost)} of --init-from.")
    for path in (f"weights/{head}" for head in task.pretrained.family.head):
        values[path] = _with_labels(np.asarray(values[path]), earlier.task.metadata["labels"], task.metadata["labels"])
    log.info(f"Starting from the {earlier.adapter_config.method} adapter of {task.config.init_from}.")
    return map_by_path(lambda path, leaf: jax.device_put(values.get(path, leaf), leaf.sharding), fresh)


def _with_labels(head: np.ndarray, old: list[str], new: list[str]) -> np.ndarray:
    if head.ndim == 1 and (dropped := sorted(set(old) - set(new))):
        log.warning(
            f"The new data lacks {len(dropped)} classes of --init-from, such as {dropped[0]!r}. They are dropped."
        )
    ids = {label: id for id, label in enumerate(old)}
    with_blank = np.concatenate([head, np.zeros_like(head[..., :1])], axis=-1)
    return with_blank[..., [ids.get(label, -1) for label in new]]


def _is_run(source: str) -> bool:
    folder = RunFolder(source)
    return folder.record.exists() and not (folder.path / peft.CONFIG).exists()


def _earlier_run(config: Config) -> Run:
    source, where = str(config.init_from), {"model": config.model, "revision": config.revision, "mesh": config.mesh}
    if _is_run(source):
        return open_run(source, lambda stored: stored.with_given(**where), config.init_checkpoint)
    return open_model(Config().with_given(**where), source)


def _earlier_config(config: Config) -> Config:
    resumed = RunFolder(config.workdir).started_record() if config.workdir else None
    if resumed and resumed["config"].get("init_from") == config.init_from:  # Its source may since have been deleted.
        return Config.from_dict(resumed["config"])
    if _is_run(str(config.init_from)):
        record = RunFolder(str(config.init_from)).read_record()
        return _with_layout(Config.from_dict(record["config"]), record["facts"])
    source = Source.find(str(config.init_from), marker=peft.CONFIG)
    settings = source.json(peft.CONFIG)
    base = (
        Config(model=config.model)
        if config.model
        else Config(settings.get("base_model_name_or_path"), settings.get("revision"))
    )
    require(base.model, f"{config.init_from} does not name its base model. Give --model.")
    run = open_model(base.with_given(revision=config.revision), source.name)
    return _with_layout(base.with_given(adapter=run.adapter_config), run.task.stored_metadata or {})


def _with_layout(config: Config, metadata: dict[str, Any]) -> Config:
    size = metadata.get("preprocessing", {}).get("size")
    return config.with_given(data=config.data.with_given(template=metadata.get("template"), image_size=size))
