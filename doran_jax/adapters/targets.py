"""Which kernels of a parameter tree a config names, and their shapes as matrices."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax
from jaxtyping import Array, Float

from doran_jax.errors import require
from doran_jax.trees import parent

Weights = Mapping[str, Any]
"""The base model's arrays by path."""


def matching(weights: Weights, patterns: Iterable[str]) -> list[str]:
    """The modules with a kernel whose path ends in one of the glob patterns."""
    modules = [parent(path) for path in weights if path.endswith("/kernel")]
    return [m for m in modules if any(fnmatchcase(m, p) or fnmatchcase(m, f"*/{p}") for p in patterns)]


def find_targets(weights: Weights, patterns: tuple[str, ...]) -> list[str]:
    names = ", ".join(sorted({module.rpartition("/")[2] for module in matching(weights, ["*"])}))
    for pattern in patterns:
        require(matching(weights, [pattern]), f"--adapter.targets: {pattern!r} matches no kernel. Valid: {names}.")
    return matching(weights, patterns)


def matrix_shape(weights: Weights, module: str) -> tuple[int, int]:
    """`(inputs, outputs)` of a kernel with any number of axes.

    The outputs are the bias's axes. Without a bias they are the last axis, or the last two in the
    `[inputs, heads, head_size]` kernels of Flax's own attention.
    """
    shape, bias = weights[f"{module}/kernel"].shape, weights.get(f"{module}/bias")
    if bias is None:
        axes = 2 if len(shape) == 3 and module.rpartition("/")[2] in ("query", "key", "value") else 1
    else:
        axes = bias.ndim
        require(shape[-axes:] == bias.shape, f"{module} looks like a stack of scanned layers, which is unsupported.")
    return math.prod(shape[:-axes]), math.prod(shape[-axes:])


def uniform_factor(key: Array, inputs: int, outputs: int, dtype: Any = float) -> Float[Array, "inputs outputs"]:
    """Uniform in +-1/sqrt(inputs), as LoRA's A is."""
    return jax.random.uniform(key, (inputs, outputs), dtype, -(inputs**-0.5), inputs**-0.5)
