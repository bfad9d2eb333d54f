"""Opening a stored run, or any model with or without a PEFT adapter, for use."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from doran_jax.adapters import low_rank, transform
from doran_jax.config import AdapterConfig, Config
from doran_jax.errors import UserError, require
from doran_jax.hub import peft
from doran_jax.hub.source import Source
from doran_jax.models.sampling import Decoding
from doran_jax.ops import allocator
from doran_jax.runs.folder import RunFolder
from doran_jax.runs.identity import differences, model_identity
from doran_jax.runs.layout import Layout
from doran_jax.tasks.generation import Answer
from doran_jax.tasks.language import LanguageTask
from doran_jax.tasks.registry import make_task
from doran_jax.tasks.resumable import UNSAVED
from doran_jax.tasks.task import Evaluation
from doran_jax.tasks.vision import VisionTask
from doran_jax.training import checkpoints, sharding
from doran_jax.trees import Tree, by_path

log = logging.getLogger(__name__)


class Run:
    """A model and its adapter. The base weights are read when first needed."""

    def __init__(self, layout: Layout, adapter: Tree, adapter_config: AdapterConfig, step: int | None = None) -> None:
        self.layout, self.task, self.adapter, self.adapter_config = layout, layout.task, adapter, adapter_config
        self.model, self.step = self.task.model(), step

    @functools.cached_property
    def params(self) -> Tree:
        """Merged, for `run.model.apply({"params": run.params}, ...)`."""
        with jax.set_mesh(self.layout.devices):
            return merge_in_place(self.layout.load_base(), self.adapter, self.adapter_config)

    def evaluate(self) -> Evaluation:
        held_out = self.task.held_out_data()
        require(held_out is not None, "There is no evaluation data. Give --data.")
        with self._running() as params:
            return self.task.evaluate(params, held_out, UNSAVED)

    def generate(self, prompts: Sequence[str], batch_size: int = 32, seed: int = 0, **decoding: Any) -> list[Answer]:
        """`decoding` takes max_new_tokens, beams, temperature, top_k and top_p."""
        if not isinstance(self.task, LanguageTask):
            raise UserError("This is not a language model. Use `doran predict`.")
        require(prompts and not isinstance(prompts, str), "Give a list of one or more prompts.")
        require(batch_size > 0, "--batch-size must be above 0.")
        settings = Decoding(**decoding)
        with self._running() as params:
            return self.task.generate(params, prompts, settings, batch_size, seed)

    def predict(self, images: Sequence[str]) -> list[dict[str, Any]]:
        """For image files or folders: each one's `image` name, its `prediction`, and that label's `probability`."""
        if not isinstance(self.task, VisionTask):
            raise UserError("This is not an image classifier. Use `doran generate`.")
        require(images and not isinstance(images, str), "Give a list of one or more image files.")
        with self._running() as params:
            return self.task.predict(params, images)

    @contextlib.contextmanager
    def _running(self) -> Iterator[Tree]:
        params = self.params
        with jax.set_mesh(self.layout.devices), allocator.reuse_pages():
            yield params


def load_run(path: str | os.PathLike[str], model: str | None = None, dtype: str | None = None) -> Run:
    """Opens a run folder at its latest checkpoint. `model` says where the base model is, if it has moved."""
    return open_run(os.fspath(path), lambda config: config.with_given(model=model, dtype=dtype))


def open_run(path: str, adjust: Callable[[Config], Config]) -> Run:
    folder = RunFolder(path)
    record, step = folder.read_record(), checkpoints.latest_step(folder.checkpoints)
    require(step, f"{path} has no checkpoint yet.")
    if step < record["steps"]:
        log.warning(f"{path} is unfinished: using step {step} of {record['steps']}.")
    # The devices that trained a run need not be the ones here.
    stored = {key: value for key, value in record["config"].items() if key not in ("mesh", "compute", "cluster")}
    config = adjust(Config.from_dict(stored))
    if config.model != stored["model"]:
        config = dataclasses.replace(config, revision=None)
    task = make_task(config, record["facts"])
    changed = "\n".join(differences({"model": record["model"]}, {"model": model_identity(task)}))
    require(not changed, f"{config.model} is not the model that {path} was trained on:\n{changed}")
    layout = Layout(task)
    adapter = checkpoints.load_adapter(folder.checkpoints, step, layout.placed(layout.state.adapter))
    return Run(layout, adapter, task.config.adapter, step)


def open_model(config: Config, peft_adapter: str | None) -> Run:
    task = make_task(config)
    pretrained = task.pretrained
    adapter = peft.Adapter({}, {}, AdapterConfig(method="lora"))
    source = Source.find(peft_adapter, marker=peft.CONFIG) if peft_adapter else pretrained.source
    if peft_adapter:
        adapter = peft.read_adapter(source, pretrained)
    head = adapter.head or pretrained.read_head(pretrained.tensors)
    task.adopt_metadata(pretrained.source if head and not adapter.head else source, head)
    kernels = {
        module: low_rank.from_factors(pretrained.read(f"{module}/kernel", config.dtype), *leaves)
        for module, leaves in adapter.factors.items()
    }
    return Run(Layout(task), jax.device_get({"kernels": kernels, "weights": head}), adapter.config)


def merge_in_place(base: Tree, adapter: Tree, config: AdapterConfig, keep_base: bool = False) -> Tree:
    """`merge(attach(...))`. Unless `base` is kept, its kernels are freed one by one, so there is no second copy."""
    for path, change in transform.emit(by_path(base), adapter, config).items():
        old = by_path(base).get(path)
        base = transform.merge(transform.overlay(base, {path: change}))
        if old is not None:
            new = jax.device_put(by_path(base)[path], sharding.shardings({path: old}, old.sharding.mesh)[path])
            base = transform.overlay(base, {path: new.block_until_ready()})
            if not keep_base:
                old.delete()
    return base
