"""LoRA, DoRA, tau-DoRA and DoRAN, which differ only in where `a`, `b` and `gain` come from."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from doran_jax.adapters import hypernetwork, magnitude
from doran_jax.adapters.norm import column_norms, squared_column_norms
from doran_jax.adapters.targets import Weights, as_matrix, find_targets, matching, matrix_shape, uniform_factor
from doran_jax.config import AdapterConfig
from doran_jax.errors import require
from doran_jax.structs import LowRankKernel
from doran_jax.trees import Tree, parent


def init(key: Array, weights: Weights, config: AdapterConfig) -> Tree:
    """`{"kernels": {module: leaves}, "hypernetworks": {parent module: trunk}}`."""
    targets = find_targets(weights, config.patterns)
    emitted = set(matching(weights, config.shared)) & set(targets) if config.method == "doran" else set()
    require(
        emitted or config.method != "doran",
        f"doran has no hypernetwork to build: no target {config.patterns} is among --adapter.shared {config.shared}. "
        "Add one, or use --adapter.method tau_dora.",
    )
    kernels, trunks = {}, {}
    for index, module in enumerate(targets):
        w2b_shape = hypernetwork.second_layer_shape(weights, module, config) if module in emitted else None
        w, shape = weights[f"{module}/kernel"], matrix_shape(weights, module, config)
        kernels[module], trunk = _init_kernel(key, index, w, shape, w2b_shape, config)
        if trunk:
            trunks[parent(module) or "."] = trunk
    return {"kernels": kernels} | ({"hypernetworks": trunks} if trunks else {})


def emit(weights: Weights, adapter: Tree, config: AdapterConfig) -> dict[str, LowRankKernel]:
    kernels = {}
    for module, leaves in adapter["kernels"].items():
        trunk = adapter.get("hypernetworks", {}).get(parent(module) or ".")
        frozen = weights[f"{module}/kernel"], weights.get(f"{module}/squared_norms")
        kernels[f"{module}/kernel"] = _emit_kernel(*frozen, leaves, trunk, config)
    return kernels


def cached_norms(weights: Weights, adapter: Tree) -> dict[str, Array]:
    """`colsum(W0^2)`, which `emit` takes from its weights if they have it. In the adapter, it could be decayed."""
    return {
        f"{module}/squared_norms": squared_column_norms(as_matrix(weights[f"{module}/kernel"], len(leaves["m"])))
        for module, leaves in adapter.get("kernels", {}).items()
        if "m" in leaves
    }


# Both functions are jitted so that a model's identical layers are traced once.
@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _init_kernel(
    key: Array, index: int, w: Array, shape: tuple[int, int], w2b_shape: tuple[int, int] | None, config: AdapterConfig
) -> tuple[Tree, Tree]:
    (inputs, outputs), dtype = shape, jnp.promote_types(w.dtype, jnp.float32)
    factor_key, trunk_key = jax.random.split(jax.random.fold_in(key, index))
    a = uniform_factor(factor_key, inputs, config.r, dtype)
    leaves = {} if config.method == "lora" else magnitude.init(as_matrix(w, outputs), config)
    if w2b_shape is None:
        return leaves | {"a": a, "b": jnp.zeros((config.r, outputs), dtype)}, None
    return leaves | {"w2a": a, "w2b": jnp.zeros(w2b_shape, dtype)}, hypernetwork.init_trunk(trunk_key, config, dtype)


@functools.partial(jax.jit, static_argnums=4)
def _emit_kernel(
    w: Array, squared_norms: Array | None, leaves: Tree, trunk: Tree, config: AdapterConfig
) -> LowRankKernel:
    if "w2a" in leaves:
        a, b = hypernetwork.emit_a(trunk, leaves["w2a"]), hypernetwork.emit_b(trunk, leaves["w2b"], len(leaves["m"]))
    else:
        a, b = leaves["a"], leaves["b"]
    b = b * config.scale
    matrix = as_matrix(jax.lax.stop_gradient(w), b.shape[1])
    squared_norms = squared_column_norms(matrix) if squared_norms is None else squared_norms
    gain = magnitude.gain(matrix, squared_norms, a, b, leaves, config) if "m" in leaves else None
    return LowRankKernel(None, a, b, gain, dropout=config.dropout or 0.0)


def dora_magnitude(kernel: LowRankKernel) -> Array | None:
    """The magnitude with which plain DoRA has this kernel's gain: `m n / (n + tau)`."""
    if kernel.gain is None:
        return None
    return kernel.gain * column_norms(kernel.w, squared_column_norms(kernel.w), kernel.a, kernel.b)
