"""All that a family of models must provide."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import flax.linen as nn
import numpy as np

from doran_jax.errors import require
from doran_jax.models.settings import Architecture, Compute

Renames = tuple[tuple[str, str], ...]
FUSED_ORDER = ("q", "k", "v", "gate", "up")


@dataclass(frozen=True)
class Family:
    task: Literal["language", "vision"]
    model_types: tuple[str, ...]
    architecture: Callable[[dict[str, Any]], Architecture]
    """From a config.json. Its `footprint` is the family's part of the memory estimate."""
    model: Callable[[Any, Compute], nn.Module]
    """A subclass of `Llama`; or for images, a module from pixels to logits, as `ViT` is."""
    renames: Renames
    """Regular expressions that turn a dotted parameter path into the name that transformers gives it.

    Paths that get one name are the parts of a fused matrix, in `FUSED_ORDER`.
    """
    stored_renames: Renames = ()
    """From that name to the one in checkpoints, where they differ."""
    interleaving: Callable[[Any, str], int] = lambda arch, name: 1
    """How many times the parts of a fused matrix take turns."""
    applies: Callable[[dict[str, Any]], bool] = lambda config: True
    """For a model type whose names depend on its config.json, and which is therefore several families."""
    is_multimodal: bool = False
    """Its checkpoints also hold an image encoder, which is neither loaded nor adapted, and which merging keeps."""
    export_settings: Mapping[str, Any] = field(default_factory=dict)
    """For an export's config.json."""

    @property
    def head(self) -> tuple[str, ...]:
        """The paths of a classifier, which is no part of the base model."""
        return ("head/kernel", "head/bias") if self.task == "vision" else ()

    def example_input(self, arch: Any) -> np.ndarray:
        if self.task == "vision":
            return np.zeros((1, arch.image_size, arch.image_size, 3), np.float32)
        return np.zeros((1, 1), np.int32)

    def module_name(self, path: str) -> str:
        return _rename(path.replace("/", "."), (*self.renames, (r"\.(kernel|scale)$", ".weight")))

    def stored_name(self, path: str) -> str:
        return _rename(self.module_name(path), self.stored_renames)

    def candidate_names(self, path: str) -> list[str]:
        """A backbone saved without its head lacks the first component."""
        names = [self.stored_name(path), self.module_name(path)]
        return names + [name.partition(".")[2] for name in names]

    def fused_rows(self, arch: Architecture, outputs: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Given every parameter's number of outputs: where those of each part lie in their fused tensor."""
        groups: dict[str, list[str]] = {}
        for path in outputs:
            groups.setdefault(self.stored_name(path), []).append(path)
        rows: dict[str, np.ndarray] = {}
        for name, paths in ((name, paths) for name, paths in groups.items() if len(paths) > 1):
            paths.sort(key=lambda path: FUSED_ORDER.index(path.split("/")[-2]))
            turns, ends = self.interleaving(arch, name), np.cumsum([outputs[path] for path in paths])
            parts = np.split(np.arange(ends[-1]).reshape(turns, -1), ends[:-1] // turns, axis=1)
            rows |= {path: part.ravel() for path, part in zip(paths, parts, strict=True)}
        return rows


def _rename(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def require_implemented(config: dict[str, Any], key: str, *implemented: Any) -> None:
    """The first implemented value is also what a missing key means."""
    value = config.get(key, implemented[0])
    require(value in implemented, f"config.json sets {key} to {value!r}; implemented: {list(implemented)}.")
