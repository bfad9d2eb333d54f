"""What the trainer asks of a task."""

import abc
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtyping import Array

from doran_jax import defaults
from doran_jax.config import Config
from doran_jax.errors import DivergedError
from doran_jax.hub.pretrained import Pretrained
from doran_jax.hub.source import Source
from doran_jax.models.settings import Compute
from doran_jax.tasks.resumable import Resumable
from doran_jax.tasks.training_data import TrainingData
from doran_jax.trees import Tree

REFERENCE = "reference"
"""Where a parameter tree holds another model's, for a loss that compares the two."""


@dataclass(frozen=True)
class Evaluation:
    results: dict[str, Any]
    predictions: list[dict[str, Any]]
    summary: str

    def __post_init__(self) -> None:
        if not math.isfinite(self.results["loss"]):
            raise DivergedError("The held-out loss is not finite: the weights have diverged.")


class Task(abc.ABC):
    config: Config
    """With this task's defaults filled in."""
    has_reference = False
    """Whether the loss and the evaluation read `params[REFERENCE]`."""

    def __init__(self, pretrained: Pretrained, config: Config, metadata: dict[str, Any] | None) -> None:
        """`metadata` are what `self.metadata` gave when a stored run was trained."""
        self.pretrained, self.config, self.stored_metadata = pretrained, config, metadata

    def model(self, remat: bool = False, attention: str | None = None) -> Any:
        compute = Compute(self.config.dtype, remat, attention or self.config.compute.attention or "portable")
        return self.pretrained.family.model(self.pretrained.arch, compute)

    @property
    @abc.abstractmethod
    def metadata(self) -> dict[str, Any]:
        """What was taken from the training data and is needed to use the run without it."""

    @property
    @abc.abstractmethod
    def row_length(self) -> int:
        """The longest row that any data could need."""

    @abc.abstractmethod
    def check_training_source(self) -> None:
        """Opens the training data, without the work of preparing it."""

    def adopt_metadata(self, source: Source, head: dict[str, Any]) -> None:  # noqa: B027
        """For a model or adapter that is not a run: takes from its files what a run would have stored."""

    def new_weights(self) -> dict[str, Array]:
        """Parameters that the base model lacks, by path. Every method trains them whole."""
        return {}

    @staticmethod
    @abc.abstractmethod
    def has_test_split(source: str) -> bool: ...

    @property
    def held_out_source(self) -> str | None:
        data = self.config.data
        if data.eval != "auto":
            return data.eval
        return data.train if data.train and self.has_test_split(data.train) else None

    def training_data(self) -> TrainingData:
        """Also fills in the defaults that follow from its size."""
        data = self._read_training_data()
        self.config = defaults.for_examples(self.config, len(data), self.pretrained.family.task == "language")
        return data

    @abc.abstractmethod
    def _read_training_data(self) -> TrainingData: ...

    @abc.abstractmethod
    def held_out_data(self) -> Any | None:
        """Reads and checks the evaluation data, so that a bad file is found before training."""

    def data_notes(self) -> list[str]:
        """What a user should know about how the data was read, once it has been."""
        return []

    @abc.abstractmethod
    def validation_sample(self, held_out: Any | None, size: int) -> Any | None:
        """At most `size` rows to watch during training: of the source's validation split, or else of `held_out`."""

    @abc.abstractmethod
    def validation_losses(self, params: Tree, sample: Any) -> dict[str, float]:
        """`eval_loss`, and any other cheap score."""

    @abc.abstractmethod
    def row_digests(self, held_out: Any) -> list[str]:
        """A short hash of each row of held-out data, or of a validation sample."""

    @staticmethod
    @abc.abstractmethod
    def loss(model: Any, params: Tree, rows: Tree) -> tuple[Array, dict[str, Array]]:
        """With any other metrics, each summed over one micro-batch."""

    @abc.abstractmethod
    def evaluate(self, params: Tree, held_out: Any, resumable: Resumable) -> Evaluation: ...

    @abc.abstractmethod
    def export_extras(self, folder: Path) -> dict[str, Any]:
        """Writes what an exported model needs beside its weights, and returns additions to its config.json."""

    def merged_weight(self, path: str, weight: Array) -> Array:
        """With `merged_settings`, fits a merged model to the inputs that the run was trained on."""
        return weight

    def merged_settings(self) -> dict[str, Any]:
        return {}
