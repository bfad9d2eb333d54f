"""Every setting of a run, and its default. Each field is also a flag: `optim.learning_rate` is `--optim.learning-rate`.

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
    rank: Positive[int] | None = None
    """Default: 8. It also sizes vera (256), prefix (its slots) and parallel (its units)."""
    alpha: Positive[float] | None = None
    """The update is scaled by alpha / rank. Default: twice the rank for text, otherwise the rank."""
    dropout: NonNegative[float] | None = None
    """On the input of the low-rank branch. Default: 0."""
    targets: tuple[str, ...] | None = None
    """Any of q k v o gate up down, or glob patterns for the end of a path. Default: all for text, otherwise q v."""
    shared: tuple[str, ...] = ("q", "v")
    """The targets whose factors DoRAN's hypernetworks emit. Siblings in the tree share one pair."""
    heads: Positive[int] | None = None
    """Output blocks of the widest shared kernel. Default: the model's attention heads."""
    hidden: Positive[int] | None = None
    """Hidden width of the hypernetwork for B. Default: the number of heads, at least 16."""
    generator: Literal["mlp", "kan"] = "mlp"
    """The hypernetworks' hidden map: the paper's linear layer and leaky ReLU, or a KAN layer."""
    tau: Literal["learned", "fixed", "none"] = "learned"
    """For tau_dora and doran."""
    tau_init: Positive[float] = 0.1
    """Tau starts at this multiple of its matrix's mean column norm."""
    w1b_init: Positive[float] = 1.0
    """W1B starts with this multiple of the deviation sqrt(2 / hidden)."""
    detach_norm: bool | None = None
    """Stop the gradient at the column norm. Default: only for dora, as PEFT does."""
    tokens: tuple[int, ...] | None = None
    """Ids of tokens whose embedding rows are trained too. Default: the template's that the base never trained."""
    output_axes: tuple[str, ...] = ()
    """For kernels of your own with three or more axes, how many last axes are outputs, such as q_proj=2 conv=1."""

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
    """A file, folder or glob; hf:NAME; builtin:bookings or builtin:commonsense; tfds:NAME, vtab:TASK or fgvc:SET."""
    eval: str | None = "auto"
    """Held-out data. auto takes the test split that comes with data.train, or else its validation split."""
    max_length: int = 2048
    """Tokens in one example. A longer conversation is split and a longer prompt shortened; a response never is."""
    template: Template | None = None
    """How a prompt is laid out. Default: the model's chat template; without one, alpaca for instructions and labels."""
    train_on_prompt: bool = False
    """Put the loss on the prompt as well as on the response."""
    columns: tuple[str, ...] = ()
    """Your names for the columns, such as prompt=Question completion=Answer. NAME= leaves a column out."""
    encoding: str | None = None
    """Of text files that are not UTF-8, such as cp1252 or utf-16."""
    skip_bad_rows: bool = False
    """Leave out and count the rows and images that cannot be used, rather than stop."""
    fraction: Positive[float] = 1.0
    """Train on this share of each class, for epochs / fraction epochs."""
    validate: bool = False
    """For tuning: evaluate on data.train's validation split, or else on a tenth set aside, and never on data.eval."""
    spare_test: bool = False
    """With validate, set a tenth aside if the validation split is what data.eval would take. A sweep does this."""
    image_size: Positive[int] | None = None
    """Pixels along each side. Default: the checkpoint's."""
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
    """The peak rate. The default depends on the task, the method and the model's width."""
    schedule: Literal["linear", "cosine", "constant"] | None = None
    """After the warm-up. Default: linear for text, otherwise cosine."""
    warmup_steps: NonNegative[int] | None = None
    """Default: a tenth of the steps, at most 100."""
    weight_decay: NonNegative[float] = 0.0
    clip_norm: NonNegative[float] = 1.0
    """Largest global gradient norm; 0 turns clipping off."""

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
    """For multiple-choice rows. The first gives the accuracy in results.json."""
    limit: Positive[int] | None = None
    """Score a seeded sample of this many rows of each task."""
    exact_match: bool = True
    """Decode an answer to each free-form row, and score it."""
    longest_answer: Positive[int] = 64
    """Answers are decoded only if half of them have at most this many tokens, or if they mark a final answer."""
    answer_pattern: str | None = None
    """A regular expression whose last match is the final answer. Default: GSM8K's ####, where all answers have it."""
    every_turn: bool = False
    """Decode and score each reply of a conversation, not only the last."""
    max_new_tokens: Positive[int] | None = None
    """Of a decoded answer. Default: twice its reference's length, and at least 256 before a final answer."""
    batch_size: Positive[int] = 32
    """The most prompts decoded at once. Fewer are taken where memory requires it."""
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
        return dataclasses.replace(self, exact_match=True, longest_answer=2**31)


@dataclass(frozen=True)
class MeshConfig(Section):
    """How devices are arranged. Axes left unset share the devices that remain."""

    prefix = "mesh."

    data: Positive[int] | None = None
    """Splits the batch."""
    fsdp: Positive[int] | None = None
    """Splits the batch and the weights, which are gathered layer by layer."""
    tensor: Positive[int] | None = None
    """Splits heads and MLP units."""


@dataclass(frozen=True)
class ComputeConfig(Section):
    """Overrides of choices that affect speed and memory."""

    prefix = "compute."

    rows: Positive[int] | None = None
    """Packed rows, or images, that one device takes at a time. Default: the fastest that fits."""
    remat: bool | None = None
    """Recompute each layer in the backward pass. Default: where memory requires it."""
    attention: Literal["portable", "cudnn", "splash"] | None = None
    """Default: an accelerator's fused kernel, if at this run's shapes it agrees with the portable one and is faster."""
    device_memory: Positive[float] | None = None
    """GiB that one device may use. Default: what it reports."""


@dataclass(frozen=True)
class ClusterConfig(Section):
    """How several hosts find each other. With none of these set, the run is a single process."""

    prefix = "cluster."

    detect: bool = False
    """Take the addresses from the TPU pod or from Slurm."""
    coordinator: str | None = None
    """HOST:PORT of process 0."""
    processes: Positive[int] | None = None
    process_id: NonNegative[int] | None = None
    local_devices: tuple[int, ...] | None = None
    """The GPUs of this host that this process takes. Give it where --cluster.coordinator starts several on a host."""
    timeout: Positive[int] = 100
    """Seconds of silence after which a host counts as dead."""

    def check(self) -> None:
        given = [value is not None for value in (self.coordinator, self.processes, self.process_id)]
        require(all(given) or not any(given), "Give --cluster.coordinator, .processes and .process-id together.")
        require((self.process_id or 0) < (self.processes or 1), "--cluster.process-id must be below .processes.")


@dataclass(frozen=True)
class Config(Section):
    """Fine-tune a model. Flags override the file given with --config FILE; the same command again resumes."""

    model: str | None = None
    """A Hugging Face model name, or a folder with config.json and safetensors."""
    revision: str | None = None
    """A branch or commit of a model on the hub."""
    init_from: str | None = None
    """A run or a PEFT adapter to start from. It also gives the adapter's method, rank and targets."""
    init_checkpoint: str = "last"
    """Which checkpoint of an --init-from run to start from: last, best, or a step's number."""
    workdir: str | None = None
    """The run folder, local or gs://. Default: runs/MODEL-METHOD."""
    seed: NonNegative[int] = 0
    dtype: DType = "bfloat16"
    """Of the frozen weights and the matmuls. The adapter and the optimizer are float32."""
    quantize: Quantization | None = None
    """Store the layers' frozen weights in 4 or 8 bits. This saves memory, and costs some accuracy."""
    batch_size: Positive[int] = 32
    """Examples per optimizer step, over all devices."""
    steps: Positive[int] | None = None
    """Takes precedence over epochs."""
    epochs: Positive[float] | None = None
    """Default: 3 for text, 1 for preference pairs, and 20 for images."""
    log_every: Positive[int] = 1
    checkpoint_every: Positive[int] = 200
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


def resolve(config: Config, width: int, heads: int, image_size: int | None, on_pairs: bool = False) -> Config:
    """Fills in the defaults that depend on the model and the objective. `image_size` is None for a language model."""
    method = config.adapter.method
    targets = PROJECTIONS if image_size is None and method != "vera" else AdapterConfig().patterns
    if image_size is None:
        rank = {"vera": 256, "prefix": 28, "parallel": min(width // 16, 256)}.get(method, 8)
        by_width = float(f"{min(2e-4 * (4096 / width) ** 1.2, 3e-3):.0e}")
        learning_rate = {"vera": 4e-3, "prefix": 1e-2, "full": 2e-5}.get(method, by_width) / (10 if on_pairs else 1)
        scale, schedule, epochs = 2, "linear", 1 if on_pairs else 3
    else:
        rank = {"vera": 256}.get(method, 8)
        learning_rate = {"vera": 1e-2, "prefix": 1e-2, "full": 1e-4}.get(method, 5e-3)
        scale, schedule, epochs = 1, "cosine", 20
    adapter = config.adapter.with_defaults(rank=rank, targets=targets, dropout=0.0, heads=heads)
    return dataclasses.replace(
        config.with_defaults(epochs=epochs),
        adapter=adapter.with_defaults(alpha=scale * adapter.r),
        data=config.data.with_defaults(image_size=image_size),
        optim=config.optim.with_defaults(learning_rate=learning_rate, schedule=schedule),
    )
