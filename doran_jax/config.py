"""Every setting of a run. `defaults.py` fills in those left at None. Each field is also a flag.

This module imports no array library, so that `--help` is instant.
"""

import dataclasses
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from doran_jax.errors import UserError, require
from doran_jax.section import NonNegative, Positive, Section

Method = Literal["lora", "dora", "tau_dora", "doran", "vera", "prefix", "parallel", "full"]
DType = Literal["bfloat16", "float32"]
Quantization = Literal["nf4", "int8"]
Template = Literal["alpaca", "plain", "chat"]
Protocol = Literal["likelihood", "published"]

COLUMNS = (
    *("instruction", "input", "output", "answer", "prompt", "completion", "text", "label", "image"),
    *("messages", "system", "history", "tools", "desirable", "chosen", "rejected"),
)
PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
LARGEST_DEFAULT_BATCH = 32
INCIDENTAL = ("workdir", "log_every", "checkpoint_every", "profile", "mesh", "compute", "cluster")
"""The settings that say where and how a run is carried out, and not what it is."""


def is_among(name: str, groups: tuple[str, ...]) -> bool:
    """Whether a dotted name is one of `groups`, or inside one."""
    return any(f"{name}.".startswith(f"{group}.") for group in groups)


@dataclass(frozen=True)
class AdapterConfig(Section):
    """What is trained."""

    prefix = "adapter."

    method: Method = "doran"
    """This chooses the kind of adapter. With full, every weight is trained."""
    rank: Positive[int] | None = None
    """This is the rank of each update (8), or the size of vera (256), prefix (its slots) or parallel (its units)."""
    alpha: Positive[float] | None = None
    """The update is scaled by alpha / rank. Default: twice the rank for text, otherwise the rank."""
    dropout: NonNegative[float] | None = None
    """This share of the low-rank branch's inputs is dropped in training. Default: 0."""
    targets: tuple[str, ...] | None = None
    """Adapt any of q k v o gate up down, or of glob patterns for a path's end. Default: all."""
    shared: tuple[str, ...] = ("q", "v")
    """DoRAN's hypernetworks emit the factors of these targets. Siblings in the tree share one pair."""
    heads: Positive[int] | None = None
    """The widest shared kernel is emitted in this many blocks. Default: the model's attention heads."""
    hidden: Positive[int] | None = None
    """The hypernetwork for B has this many hidden units. Default: the number of heads, at least 16."""
    generator: Literal["mlp", "kan"] = "mlp"
    """The hypernetworks' hidden map is the paper's linear layer and leaky ReLU (mlp), or a KAN layer."""
    tau: Literal["learned", "fixed", "none"] = "learned"
    """In tau_dora and doran, tau is learned, is fixed at its start, or is left out."""
    tau_init: Positive[float] = 0.1
    """Tau starts at this multiple of its matrix's mean column norm."""
    w1b_init: Positive[float] = 1.0
    """W1B starts with this multiple of the deviation sqrt(2 / hidden)."""
    detach_norm: bool | None = None
    """Stop the gradient at the column norm. Default: only for dora, as PEFT does."""
    tokens: tuple[int, ...] | None = None
    """Also train the embeddings of these token ids. Default: those in the template that the base never learned."""
    output_axes: tuple[str, ...] = ()
    """For your own kernels of three or more axes, say how many last axes are outputs, as in q_proj=2 conv=1."""

    def check(self) -> None:
        require((self.dropout or 0) < 1, f"--adapter.dropout must be below 1, not {self.dropout}.")
        require(self.patterns, "--adapter.targets is empty.")

    @property
    def patterns(self) -> tuple[str, ...]:
        return ("q", "v") if self.targets is None else self.targets

    @property
    def r(self) -> int:
        return self.rank or 8

    @property
    def scale(self) -> float:
        return (self.alpha or self.r) / self.r

    @property
    def hidden_width(self) -> int:
        return self.hidden or max(self.heads or 0, 16)

    @property
    def detaches_norm(self) -> bool:
        return self.method == "dora" if self.detach_norm is None else self.detach_norm


@dataclass(frozen=True)
class DataConfig(Section):
    """What is trained on."""

    prefix = "data."

    train: str | None = None
    """Train on a file, folder or glob, or on hf:NAME, builtin:NAME, tfds:NAME, vtab:TASK or fgvc:SET."""
    eval: str | None = "auto"
    """Evaluate on this data. auto takes the test split that comes with --data.train, or else its validation split."""
    max_length: int = 2048
    """An example has at most this many tokens. A conversation is split, and a prompt shortened, to fit."""
    template: Template | None = None
    """Lay prompts out this way. Default: the model's chat template; without one, alpaca for instructions."""
    train_on_prompt: bool = False
    """Put the loss on the prompt as well as on the response."""
    columns: tuple[str, ...] = ()
    """Give your names for the columns, as in prompt=Question completion=Answer. NAME= leaves a column out."""
    encoding: str | None = None
    """Read text files in this encoding, such as cp1252 or utf-16. Default: UTF-8."""
    skip_bad_rows: bool = False
    """Leave out and count the rows and images that cannot be used, rather than stop."""
    fraction: Positive[float] = 1.0
    """Train on this share of each class, for epochs / fraction epochs."""
    validate: bool = False
    """Evaluate on the training data's validation split, or on a tenth set aside, and never on --data.eval."""
    spare_test: bool = False
    """With --data.validate, set a tenth aside if the validation split also serves as the test split."""
    image_size: Positive[int] | None = None
    """Images are resized to this many pixels along each side. Default: the checkpoint's size."""
    augment: bool = False
    """Train on random crops and flips, and evaluate on central crops."""

    def check(self) -> None:
        require(self.fraction <= 1, f"--data.fraction must be at most 1, not {self.fraction}.")
        for pair in self.columns:
            ours, equals, _ = pair.partition("=")
            require(
                ours in COLUMNS and equals, f"--data.columns takes NAME=YOURS with NAME in {COLUMNS}, not {pair!r}."
            )
        require(len(self.column_names) == len(self.columns), "--data.columns gives a name twice.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise UserError(f"--data.encoding {self.encoding} is unknown. Try cp1252, latin-1 or utf-16.") from None
        require(self.max_length >= 4, f"--data.max-length must be at least 4, not {self.max_length}.")

    @property
    def column_names(self) -> dict[str, str]:
        """The user's name for each of ours."""
        return dict(pair.split("=", 1) for pair in self.columns)

    @property
    def spares_test(self) -> bool:
        return self.spare_test and self.eval == "auto"


@dataclass(frozen=True)
class OptimConfig(Section):
    """AdamW and its schedule."""

    prefix = "optim."

    learning_rate: NonNegative[float] | None = None
    """The rate peaks at this value. The default depends on the task, the method and the model's width."""
    schedule: Literal["linear", "cosine", "constant"] | None = None
    """The rate follows this curve after the warm-up. Default: linear for text, otherwise cosine."""
    warmup_steps: NonNegative[int] | None = None
    """The rate rises for this many steps. Default: a tenth of the steps, at most 100."""
    weight_decay: NonNegative[float] = 0.0
    """AdamW decays the adapter's matrices by this much, but not its magnitudes or tau."""
    tau_rate_factor: NonNegative[float] = 1.0
    """The logarithm of tau learns at this multiple of the learning rate."""
    clip_norm: NonNegative[float] = 1.0
    """The gradient is scaled down to at most this norm. 0 turns clipping off."""

    def warmup(self, steps: int) -> int:
        return min(steps // 10, 100) if self.warmup_steps is None else self.warmup_steps


@dataclass(frozen=True)
class DpoConfig(Section):
    """Preference tuning, which rows of prompt, chosen and rejected call for."""

    prefix = "dpo."

    beta: Positive[float] = 0.1
    """A higher value keeps the model closer to the one that it started as."""


@dataclass(frozen=True)
class EvalConfig(Section):
    """How held-out data is scored."""

    prefix = "eval."

    protocols: tuple[Protocol, ...] = ("likelihood",)
    """Score multiple-choice rows in these ways. The first gives the accuracy in results.json."""
    limit: Positive[int] | None = None
    """Score a seeded sample of this many rows of each task."""
    loss_only: bool = False
    """Of text, report just the loss, and score no answer, choice or label."""
    exact_match: bool = True
    """Decode an answer to each free-form row, and score it."""
    longest_answer: Positive[int] = 64
    """Answers are decoded only if half of them have at most this many tokens, or if they mark a final answer."""
    answer_pattern: str | None = None
    """The last match of this regular expression is the final answer. Default: GSM8K's ####, if all have it."""
    every_turn: bool = False
    """Decode and score each reply of a conversation, not only the last."""
    max_new_tokens: Positive[int] | None = None
    """Cut a decoded answer here. Default: twice its reference's length, and 256 or more with a pattern."""
    batch_size: Positive[int] = 32
    """At most this many prompts are decoded at once. Fewer are taken where memory requires it."""
    before: bool = False
    """Also evaluate before the first step."""
    every: NonNegative[int] | None = None
    """Validate every this many steps; 0 turns validation off. Default: about ten times a run."""
    patience: Positive[int] | None = None
    """Stop after this many validations in a row without a new lowest loss."""

    def check(self) -> None:
        require(self.protocols, "--eval.protocols is empty.")
        try:
            re.compile(self.answer_pattern or "")
        except re.error as error:
            raise UserError(f"--eval.answer-pattern is not a regular expression: {error}.") from None

    def decoding_every_answer(self) -> "EvalConfig":
        return dataclasses.replace(self, loss_only=False, exact_match=True, longest_answer=2**31)


@dataclass(frozen=True)
class MeshConfig(Section):
    """How devices are arranged. Axes left unset share the devices that remain."""

    prefix = "mesh."

    data: Positive[int] | None = None
    """This many devices split the batch."""
    fsdp: Positive[int] | None = None
    """This many devices split the batch and the weights, which are gathered layer by layer."""
    tensor: Positive[int] | None = None
    """This many devices split the heads and the MLP's units."""


@dataclass(frozen=True)
class ComputeConfig(Section):
    """Overrides of choices that affect speed and memory."""

    prefix = "compute."

    rows: Positive[int] | None = None
    """One device takes this many packed rows, or images, at a time. Default: the fastest number that fits."""
    remat: bool | None = None
    """Recompute each layer in the backward pass. Default: where memory requires it."""
    attention: Literal["portable", "cudnn", "splash"] | None = None
    """Use this kernel. Default: an accelerator's fused one, if in a trial it agrees and is faster."""
    device_memory: Positive[float] | None = None
    """One device may use this many GiB. Default: what it reports."""


@dataclass(frozen=True)
class ClusterConfig(Section):
    """How several hosts find each other. With none of these set, the run is a single process."""

    prefix = "cluster."

    detect: bool = False
    """Take the addresses from the TPU pod or from Slurm."""
    coordinator: str | None = None
    """Process 0 is reached at this HOST:PORT."""
    processes: Positive[int] | None = None
    """The run has this many processes."""
    process_id: NonNegative[int] | None = None
    """This process has this number, counted from 0."""
    local_devices: tuple[int, ...] | None = None
    """This process takes these GPUs of its host. Give it where --cluster.coordinator starts several on a host."""
    timeout: Positive[int] = 100
    """A host counts as dead after this many seconds of silence."""

    def check(self) -> None:
        given = [value is not None for value in (self.coordinator, self.processes, self.process_id)]
        require(all(given) or not any(given), "Give --cluster.coordinator, .processes and .process-id together.")
        require((self.process_id or 0) < (self.processes or 1), "--cluster.process-id must be below .processes.")


@dataclass(frozen=True)
class Config(Section):
    """Fine-tune a model. Flags override the file given with --config FILE; the same command again resumes."""

    model: str | None = None
    """Fine-tune this model: a name on the Hugging Face hub, or a folder with config.json and safetensors."""
    revision: str | None = None
    """Take this branch or commit of a model on the hub."""
    init_from: str | None = None
    """Start from this run or PEFT adapter, which also gives the adapter's method, rank and targets."""
    init_checkpoint: str = "last"
    """Start from this checkpoint of an --init-from run: last, best, or a step's number."""
    workdir: str | None = None
    """The run is kept in this folder, local or gs://. Default: runs/MODEL-METHOD."""
    seed: NonNegative[int] = 0
    """This decides the adapter's start, the order of the examples, and dropout."""
    dtype: DType = "bfloat16"
    """The frozen weights and the products have this type. The adapter and the optimizer are float32."""
    quantize: Quantization | None = None
    """Store the layers' frozen weights in 4 or 8 bits. This saves memory, and costs some accuracy."""
    batch_size: Positive[int] | None = None
    """Each optimizer step takes this many examples, over all devices. Default: 8 to 32, by the amount of data."""
    steps: Positive[int] | None = None
    """Train for this many steps, whatever --epochs says."""
    epochs: Positive[float] | None = None
    """Pass over the data this many times. Default: 1 to 3 for text and 3 to 10 for images, by the amount of data."""
    log_every: Positive[int] = 1
    """Write a line of metrics.jsonl every this many steps."""
    checkpoint_every: Positive[int] = 200
    """Save a checkpoint every this many steps, and at the end."""
    profile: bool = False
    """Trace three steps, after the first two, into the run's tensorboard folder."""
    adapter: AdapterConfig = AdapterConfig()
    data: DataConfig = DataConfig()
    optim: OptimConfig = OptimConfig()
    dpo: DpoConfig = DpoConfig()
    eval: EvalConfig = EvalConfig()
    mesh: MeshConfig = MeshConfig()
    compute: ComputeConfig = ComputeConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def run_folder(self) -> str:
        return self.workdir or f"runs/{Path(str(self.model)).name}-{self.adapter.method}"

    @property
    def examples_per_step(self) -> int:
        return self.batch_size or LARGEST_DEFAULT_BATCH

    def with_settings(self, settings: Mapping[str, Any]) -> "Config":
        """Changes settings given by their dotted names."""
        values, known = dataclasses.asdict(self), self.flat()
        for name, value in settings.items():
            require(name in known, f"There is no setting {name!r}. Names look like 'optim.learning_rate'.")
            section, _, field = name.rpartition(".")
            (values[section] if section else values)[field] = value
        return Config.from_dict(values)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Config":
        """The inverse of `dataclasses.asdict`."""
        sections: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(cls)}
        return cls(**{name: sections[name](**v) if isinstance(v, dict) else v for name, v in values.items()})
