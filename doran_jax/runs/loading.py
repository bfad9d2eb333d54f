"""Opening a stored run, or any model with or without a PEFT adapter, for use."""

import contextlib
import copy
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from doran_jax.adapters import transform
from doran_jax.config import AdapterConfig, Config
from doran_jax.data.text.prompts import Prompt, as_record
from doran_jax.errors import UserError, require
from doran_jax.hub import peft
from doran_jax.hub.source import Source
from doran_jax.models.sampling import Decoding
from doran_jax.ops import allocator
from doran_jax.runs.folder import RunFolder
from doran_jax.runs.identity import differences, model_identity
from doran_jax.runs.layout import Layout
from doran_jax.runs.reference import with_reference
from doran_jax.tasks.answer_scores import Metric, with_metrics
from doran_jax.tasks.chat import Chat
from doran_jax.tasks.generation import Answer
from doran_jax.tasks.language import LanguageTask
from doran_jax.tasks.registry import make_task
from doran_jax.tasks.resumable import UNSAVED, Resumable
from doran_jax.tasks.task import Evaluation
from doran_jax.tasks.vision import VisionTask
from doran_jax.training import checkpoints
from doran_jax.trees import Tree

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Run:
    """A model and its adapter. The base weights are read when first needed."""

    layout: Layout
    adapter: Tree
    adapter_config: AdapterConfig
    step: int | None = None
    chosen_on: frozenset[str] = frozenset()
    """If validation chose this step: a digest of each row that it looked at."""
    loaded_base: Tree = None
    folder: RunFolder | None = None

    def __post_init__(self) -> None:
        self.task = self.layout.task
        self.model = self.task.model()

    @functools.cached_property
    def base(self) -> Tree:
        return self.loaded_base or self.layout.load_base()

    @functools.cached_property
    def params(self) -> Tree:
        """For `run.model.apply`. They are merged only in plain float32: bfloat16 would round a small update away."""
        is_plain = self.task.config.dtype == "float32" and not self.task.pretrained.quantization
        with self._running() as params:
            return transform.merge(params) if is_plain else params

    def held_out_data(self) -> Any:
        held_out = self.task.held_out_data()
        require(held_out is not None, "There is no evaluation data. Give --data.")
        return held_out

    def evaluate(
        self, held_out: Any = None, resumable: Resumable = UNSAVED, metrics: Mapping[str, Metric] | None = None
    ) -> Evaluation:
        """Each of `metrics` takes a prediction and its expected answer, and its mean is added to the results."""
        held_out = self.held_out_data() if held_out is None else held_out
        task = copy.copy(self.task)
        if metrics:
            task.config = task.config.with_given(eval=task.config.eval.decoding_every_answer())
        with self._running() as params:
            evaluation = task.evaluate(with_reference(params, self.base, self.layout, self.folder), held_out, resumable)
        return with_metrics(evaluation, metrics) if metrics else evaluation

    def generate(
        self, prompts: Sequence[Prompt], batch_size: int = 32, seed: int = 0, system: str | None = None, **decoding: Any
    ) -> list[Answer]:
        """Answers each prompt, which is a text or a list of messages.

        `decoding` takes max_new_tokens, beams, temperature, top_k and top_p.
        """
        task, settings = self._language_task, Decoding(**decoding)
        is_list = prompts and not isinstance(prompts, str) and not isinstance(prompts[0], Mapping)
        require(is_list, "Give a list of one or more prompts, each a text or a list of messages.")
        require(batch_size > 0, "--batch-size must be above 0.")
        records = [as_record(prompt, system, f"Prompt {number}") for number, prompt in enumerate(prompts, start=1)]
        with self._running() as params:
            return task.generate(params, records, settings, batch_size, seed)

    def chat(self, system: str | None = None, max_length: int = 2048, seed: int = 0, **decoding: Any) -> Chat:
        """A conversation of at most `max_length` tokens. `decoding` is as for `generate`, without beams."""
        task, settings = self._language_task, Decoding(**decoding)
        with self._running() as params:
            return Chat(task, params, system, settings, max_length, seed)

    def without_adapter(self) -> "Run":
        """The base model, with this run's template and weights."""
        return Run(self.layout, {"kernels": {}}, AdapterConfig(method="lora"), loaded_base=self.base)

    @property
    def _language_task(self) -> LanguageTask:
        if not isinstance(self.task, LanguageTask):
            raise UserError("This is not a language model. Use `doran predict`.")
        return self.task

    def predict(self, files: Sequence[str], top_k: int = 1) -> list[dict[str, Any]]:
        """For each image, or each row of a table: its `prediction` and that label's `probability`, or an `error`.

        An image's name is `image`, and a row keeps its columns. With `top_k`, `top` lists the likeliest labels.
        """
        require(self.task.metadata.get("labels"), "This is not a classifier. Use `doran generate`.")
        require(files and not isinstance(files, str), "Give a list of one or more files.")
        assert isinstance(self.task, LanguageTask | VisionTask)
        with self._running() as params:
            return self.task.predict(params, files, top_k)

    @contextlib.contextmanager
    def _running(self) -> Iterator[Tree]:
        with jax.set_mesh(self.layout.devices):
            params = transform.attach(self.base, self.adapter, self.adapter_config)
            with allocator.reuse_pages():
                yield params


def load_run(
    path: str | os.PathLike[str], model: str | None = None, dtype: str | None = None, checkpoint: str | int = "last"
) -> Run:
    """Opens a run, to generate, predict or evaluate with.

    Args:
        path: The run's folder.
        model: Where the base model is now, if it has moved.
        dtype: Of the frozen weights and the products. Default: the run's.
        checkpoint: `last`, `best`, or a step's number.

    >>> len(load_run("runs/chat").generate(["Hello"], max_new_tokens=8))
    1
    """
    return open_run(os.fspath(path), lambda config: config.with_given(model=model, dtype=dtype), str(checkpoint))


def open_run(path: str, adjust: Callable[[Config], Config], checkpoint: str = "last") -> Run:
    folder = RunFolder(path)
    record = folder.read_record()
    # The devices that trained a run need not be the ones here.
    stored = {key: value for key, value in record["config"].items() if key not in ("mesh", "compute", "cluster")}
    config = adjust(Config.from_dict(stored))
    trained_on = stored.get("quantize")
    require(
        config.quantize == trained_on,
        f"{path} was trained {f'with --quantize {trained_on}' if trained_on else 'without --quantize'}, and its "
        "adapter fits only those weights. Leave out --quantize.",
    )
    if config.model != stored["model"]:
        config = dataclasses.replace(config, revision=None)
    task = make_task(config, record["facts"])
    changed = "\n".join(differences({"model": record["model"]}, {"model": model_identity(task)}))
    require(not changed, f"{config.model} is not the model that {path} was trained on:\n{changed}")
    layout = Layout(task)
    try:
        step = _step_named(checkpoint, folder)
        notes = checkpoints.read_notes(folder.checkpoints, step)
        adapter = checkpoints.load_adapter(folder.checkpoints / str(step), layout.placed(layout.adapter))
    except checkpoints.DamagedError as error:
        raise UserError(f"{error} Choose another --checkpoint, or repeat the training command to redo it.") from None
    if checkpoint == "last" and step < record["steps"] and not notes.get("stopped_early"):
        log.warning(f"{path} is unfinished: using step {step} of {record['steps']}.")
    was_chosen = checkpoint == "best" or notes.get("stopped_early") or notes.get("best_step") == step < record["steps"]
    chosen_on = validated_rows(notes) if was_chosen else frozenset()
    return Run(layout, adapter, task.config.adapter, step, chosen_on, folder=folder)


def validated_rows(notes: dict[str, Any]) -> frozenset[str]:
    return frozenset(notes["validation"]["data"])


def _step_named(checkpoint: str, folder: RunFolder) -> int:
    steps = checkpoints.saved_steps(folder.checkpoints)
    require(steps, f"{folder.path} has no checkpoint yet.")
    if checkpoint == "last":
        return steps[-1]
    if checkpoint == "best":
        checkpoint = str(checkpoints.read_notes(folder.checkpoints, steps[-1]).get("best_step", ""))
        require(checkpoint, f"{folder.path} was not validated during training, so it has no best checkpoint.")
    known = checkpoint.isdecimal() and int(checkpoint) in steps
    require(known, f"{folder.path} has no checkpoint {checkpoint}. Choose last, best or one of {steps}.")
    return int(checkpoint)


def open_model(config: Config, peft_adapter: str | None) -> Run:
    task = make_task(config)
    pretrained = task.pretrained
    adapter = peft.Adapter({}, {}, {}, AdapterConfig(method="lora"))
    source = Source.find(peft_adapter, marker=peft.CONFIG) if peft_adapter else pretrained.source
    if peft_adapter:
        adapter = peft.read_adapter(source, pretrained)
    head = adapter.head or pretrained.read_head(pretrained.tensors)
    task.adopt_metadata(pretrained.source if head and not adapter.head else source, head)
    layout = Layout(task)
    return Run(layout, layout.place(adapter._replace(head=head).tree), adapter.config)
