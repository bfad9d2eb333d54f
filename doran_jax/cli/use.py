"""The commands that use a trained run."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import arg

from doran_jax.cli.flags import Switch, parse
from doran_jax.config import ClusterConfig, Config, DType, MeshConfig, Protocol, Quantization, Template
from doran_jax.errors import require

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Subject:
    run: str | None = None
    """Use the run in this folder."""
    checkpoint: str = "last"
    """Use this checkpoint of the run: last, best, or a step's number."""
    model: str | None = None
    """Use this model without a run. With --run, it says where the run's base model is now."""
    peft: str | None = None
    """Put this LoRA or DoRA adapter, in PEFT's format, on --model."""
    dtype: DType | None = None
    """Compute in this type. Default: the run's; float32 for a merged export that needs it; otherwise bfloat16."""
    quantize: Quantization | None = None
    """Store the frozen weights of --model in 4 or 8 bits. A run always uses its own setting."""
    template: Annotated[Template | None, arg(name="data.template")] = None
    """Lay prompts out this way for --model. A run always uses its own template, and an export does by default."""
    mesh: MeshConfig = MeshConfig()
    cluster: ClusterConfig = ClusterConfig()

    def adjust(self, config: Config) -> Config:
        data = config.data.with_given(template=self.template)
        return config.with_given(model=self.model, dtype=self.dtype, quantize=self.quantize, mesh=self.mesh, data=data)

    def open(self) -> Any:
        require(self.run or self.model, "Give --run, or --model.")
        require(not (self.run and (self.peft or self.template)), "--peft and --data.template need --model, not --run.")
        require(self.run or self.checkpoint == "last", "--checkpoint goes with --run.")
        from doran_jax.hub.merged import NEEDS_FLOAT32
        from doran_jax.hub.source import Source
        from doran_jax.runs import loading
        from doran_jax.training import cluster

        cluster.start(self.cluster)
        if self.run:
            return loading.open_run(self.run, self.adjust, self.checkpoint)
        needs_float32 = Source.find(str(self.model)).json("config.json").get(NEEDS_FLOAT32)
        return loading.open_model(self.adjust(Config(dtype="float32") if needs_float32 else Config()), self.peft)


@dataclass(frozen=True, kw_only=True)
class ReadsData(Subject):
    max_length: Annotated[int | None, arg(name="data.max-length")] = None
    """An example has at most this many tokens."""
    columns: Annotated[tuple[str, ...] | None, arg(name="data.columns")] = None
    """Give your names for the columns, as in prompt=Question completion=Answer."""
    encoding: Annotated[str | None, arg(name="data.encoding")] = None
    """Read text files in this encoding, such as cp1252 or utf-16. Default: UTF-8."""

    def adjust(self, config: Config) -> Config:
        config = super().adjust(config)
        data = config.data.with_given(max_length=self.max_length, columns=self.columns)
        keeps_encoding = self.encoding is None and not self.has_new_data
        return config.with_given(data=data if keeps_encoding else dataclasses.replace(data, encoding=self.encoding))

    @property
    def has_new_data(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Evaluate(ReadsData):
    """Evaluate a run, or any model with or without a PEFT adapter. Unset flags keep the run's own settings."""

    data: str | None = None
    """Evaluate on this data. Default: the run's own held-out data."""
    workdir: str | None = None
    """Write results.json and predictions.jsonl here. Default: the run folder, or runs/eval-MODEL."""
    protocols: Annotated[tuple[Protocol, ...] | None, arg(name="eval.protocols")] = None
    """Score multiple-choice rows in these ways."""
    limit: Annotated[int | None, arg(name="eval.limit")] = None
    """Score a seeded sample of this many rows of each task; 0 scores all of them."""
    batch_size: Annotated[int | None, arg(name="eval.batch-size")] = None
    """At most this many prompts are decoded at once."""
    skip_bad_rows: Annotated[Switch, arg(name="data.skip-bad-rows")] = False
    """Leave out and count the rows and images that cannot be used, rather than stop."""
    loss_only: Annotated[Switch, arg(name="eval.loss-only")] = False
    """Of text, report just the loss, and score no answer, choice or label."""
    exact_match: Annotated[Switch, arg(name="eval.exact-match")] = False
    """Score every answer or label, however long the answers are."""
    no_exact_match: Annotated[Switch, arg(name="eval.no-exact-match")] = False
    """Decode no answer to a free-form row."""
    answer_pattern: Annotated[str | None, arg(name="eval.answer-pattern")] = None
    """The last match of this regular expression is the final answer."""
    every_turn: Annotated[Switch, arg(name="eval.every-turn")] = False
    """Decode and score each reply of a conversation, not only the last."""
    max_new_tokens: Annotated[int | None, arg(name="eval.max-new-tokens")] = None
    """A decoded answer is cut after this many tokens."""

    @property
    def has_new_data(self) -> bool:
        return bool(self.data)

    def adjust(self, config: Config) -> Config:
        config = super().adjust(config)
        names = ("protocols", "batch_size", "answer_pattern", "max_new_tokens")
        scoring = config.eval.with_given(**{name: getattr(self, name) for name in names})
        scoring = scoring.with_given(
            loss_only=self.loss_only or None,
            every_turn=self.every_turn or None,
            exact_match=False if self.no_exact_match else None,
        )
        scoring = scoring.decoding_every_answer() if self.exact_match else scoring
        scoring = scoring if self.limit is None else dataclasses.replace(scoring, limit=self.limit or None)
        data = config.data.with_given(eval=self.data, skip_bad_rows=self.skip_bad_rows or None)
        data = dataclasses.replace(data, validate=False) if self.data else data
        return config.with_given(eval=scoring, data=data)


def evaluate(flags: list[str]) -> None:
    options = parse(Evaluate, "eval", flags)
    decodes_nothing = options.no_exact_match or options.loss_only
    require(not (options.exact_match and decodes_nothing), "Give --eval.exact-match or its opposite, not both.")
    run = options.open()
    from doran_jax.runs.evaluation import evaluate_into
    from doran_jax.runs.folder import RunFolder

    folder = RunFolder(options.workdir or options.run or f"runs/eval-{Path(str(options.peft or options.model)).name}")
    folder.require_writable()
    held_out = run.held_out_data()
    for note in run.task.data_notes():
        log.info(note)
    evaluation = evaluate_into(folder, run, held_out, "eval")
    log.info(f"{evaluation.summary}\nSaved to {folder.results}.")


@dataclass(frozen=True)
class Export:
    """Write a run in a form that PEFT or transformers loads."""

    run: str
    """Export the run in this folder."""
    format: Literal["peft", "merged"]
    """Write an adapter for PEFT, or a whole model with the adapter merged in."""
    out: str
    """Write to this folder, which must be new or empty."""
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    """A merged model gets this type. Default: its base's if that keeps the update, and otherwise float32."""
    checkpoint: str = "last"
    """Export this checkpoint of the run: last, best, or a step's number."""
    model: str | None = None
    """The run's base model is now here, if it has moved."""


def export(flags: list[str]) -> None:
    options = parse(Export, "export", flags)
    from doran_jax.runs import export

    run = Subject(run=options.run, model=options.model, checkpoint=options.checkpoint).open()
    export.export(run, options.format, options.out, options.dtype)
    log.info(f"Wrote {options.out}.")
