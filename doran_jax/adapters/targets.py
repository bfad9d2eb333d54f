"""Which kernels of a parameter tree a config names, and their shapes as matrices."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax
from jaxtyping import Array, Float

from doran_jax.config import AdapterConfig
from doran_jax.errors import UserError, require
from doran_jax.trees import parent

Weights = Mapping[str, Any]
"""The base model's arrays by path."""
ATTENTION_OUTPUT_AXES = {"query": 2, "key": 2, "value": 2, "out": 1}


def matching(weights: Weights, patterns: Iterable[str]) -> list[str]:
    """The modules with a kernel whose path ends in one of the glob patterns."""
    modules = [parent(path) for path in weights if path.endswith("/kernel")]
    return [m for m in modules if any(fnmatchcase(m, p) or fnmatchcase(m, f"*/{p}") for p in patterns)]


def find_targets(weights: Weights, patterns: tuple[str, ...]) -> list[str]:
    names = ", ".join(sorted({module.rpartition("/")[2] for module in matching(weights, ["*"])}))
    for pattern in patterns:
        require(matching(weights, [pattern]), f"--adapter.targets: {pattern!r} matches no kernel. Valid: {names}.")
    return matching(weights, patterns)


def blocks_of_our_models(weights: Weights, projection: str, config: AdapterConfig) -> list[str]:
    """Each layer's `projection`, for a method that adds a parameter which another model would never read."""
    modules = matching(weights, [f"layers_*/{projection}"])
    is_ours = modules and all(f"{parent(module)}_norm/scale" in weights for module in modules)
    require(is_ours, f"{config.method} acts only in the models of `load_model`. Use a low-rank method for your own.")
    return modules


def matrix_shape(weights: Weights, module: str, config: AdapterConfig) -> tuple[int, int]:
    """`(inputs, outputs)` of a kernel with any number of axes."""
    shape = weights[f"{module}/kernel"].shape
    axes = _output_axes(weights, module, config)
    return math.prod(shape[:-axes]), math.prod(shape[-axes:])


def as_matrix(kernel: Any, outputs: int) -> Any:
    return kernel if kernel.shape[1:] == (outputs,) else kernel.reshape(-1, outputs)


def _output_axes(weights: Weights, module: str, config: AdapterConfig) -> int:
    """As the config says, or else as the kernel, its bias or Flax's own attention shows beyond doubt."""
    shape, bias = weights[f"{module}/kernel"].shape, weights.get(f"{module}/bias")
    name = module.rpartition("/")[2]
    for setting in config.output_axes:
        pattern, _, axes = setting.rpartition("=")
        require(axes.isdecimal() and matching(weights, [pattern]), f"output_axes: {setting!r} is not KERNEL=NUMBER.")
        if module in matching(weights, [pattern]):
            require(0 < int(axes) < len(shape), f"output_axes: {setting!r} does not fit {module}, of shape {shape}.")
            return int(axes)
    if len(shape) == 2 and (bias is None or bias.ndim == 1):
        return 1
    if bias is not None:
        may_be_stacked = bias.ndim > 1 and shape[0] == bias.shape[0]
        if shape[-bias.ndim :] == bias.shape and not may_be_stacked:
            return bias.ndim
    elif name in ATTENTION_OUTPUT_AXES and _is_flax_attention(weights, module.removesuffix(name)):
        return ATTENTION_OUTPUT_AXES[name]
    raise UserError(
        f"{module} has a kernel of shape {shape}, and nothing shows which axes are its outputs. Say how many last axes "
        f"are, as in output_axes=('{name}=1',). If its first axis counts scanned layers, that is unsupported."
    )


def _is_flax_attention(weights: Weights, prefix: str) -> bool:
    """Its query is `[inputs, heads, head_size]`, and its output `[heads, head_size, outputs]`."""
    query, key, value, out = (weights.get(f"{prefix}{name}/kernel") for name in ATTENTION_OUTPUT_AXES)
    if query is None or key is None or value is None or out is None:
        return False
    may_be_stacked = len({kernel.shape[0] for kernel in (query, key, value, out)}) == 1
    return query.ndim == 3 and query.shape[1:] == out.shape[:2] and not may_be_stacked


def uniform_factor(key: Array, inputs: int, outputs: int, dtype: Any = float) -> Float[Array, "inputs outputs"]:
    """Uniform in +-1/sqrt(inputs), as LoRA's A is."""
    return jax.random.uniform(key, (inputs, outputs), dtype, -(inputs**-0.5), inputs**-0.5)
