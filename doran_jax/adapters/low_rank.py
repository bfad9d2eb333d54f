"""LoRA, DoRA, tau-DoRA and DoRAN, which differ only in where `a`, `b` and `gain` come from."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from doran_jax.adapters import hypernetwork, magnitude
from doran_jax.adapters.norm import norms_of, overlap_of, overlaps_of, squared_column_norms
from doran_jax.adapters.stacking import Stack
from doran_jax.adapters.targets import Weights, as_matrix, find_targets, matching, matrix_shape, uniform_factor
from doran_jax.config import AdapterConfig
from doran_jax.errors import require
from doran_jax.ops.backend import wide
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
            trunks[_block(module)] = trunk
    return {"kernels": kernels} | ({"hypernetworks": trunks} if trunks else {})


def emit(weights: Weights, adapter: Tree, config: AdapterConfig) -> dict[str, LowRankKernel]:
    trunks = adapter.get("hypernetworks", {})
    return {
        f"{module}/kernel": _emit_kernel(weights[f"{module}/kernel"], leaves, trunks.get(_block(module)), config)
        for module, leaves in adapter["kernels"].items()
    }


def emit_stack(
    weights: Weights, stack: Stack, trunks: list[Stack], overlaps: Array | None, config: AdapterConfig
) -> tuple[Stack, Array | None]:
    """`emit` for alike kernels, from `weights` that hold their `cached_norms`. Also returns their `a^T W0`.

    A backward pass that is given those `overlaps` need not read the frozen weights for them again.
    """
    leaves, paths = stack.arrays, tuple(f"{module}/kernel" for module in stack.names)
    blocks = [_block(module) for module in stack.names]
    trunk = trunks[0].take(blocks) if "w2a" in leaves else None
    a, b = jax.vmap(functools.partial(_factors, config=config))(leaves, trunk)
    if "m" not in leaves:
        return Stack(_kernel(a, b, None, config), paths), None
    computed = overlaps_of(a, [as_matrix(weights[path], b.shape[-1]) for path in paths])
    overlaps = computed if overlaps is None else _known_to_equal(overlaps, computed)
    squared_norms = jnp.stack([weights[f"{module}/squared_norms"] for module in stack.names])
    gain = jax.vmap(functools.partial(magnitude.gain, config=config))(squared_norms, overlaps, a, b, leaves)
    return Stack(_kernel(a, b, gain, config), paths), overlaps


def cached_norms(weights: Weights, adapter: Tree) -> dict[str, Array]:
    """`colsum(W0^2)`, which is computed once for a whole run. In the adapter, it could be decayed."""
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
    inputs, outputs = shape
    dtype = wide(w.dtype)
    factor_key, trunk_key = jax.random.split(jax.random.fold_in(key, index))
    a = uniform_factor(factor_key, inputs, config.r, dtype)
    leaves = {} if config.method == "lora" else magnitude.init(as_matrix(w, outputs), config)
    if w2b_shape is None:
        return leaves | {"a": a, "b": jnp.zeros((config.r, outputs), dtype)}, None
    return leaves | {"w2a": a, "w2b": jnp.zeros(w2b_shape, dtype)}, hypernetwork.init_trunk(trunk_key, config, dtype)


@functools.partial(jax.jit, static_argnums=3)
def _emit_kernel(w: Array, leaves: Tree, trunk: Tree, config: AdapterConfig) -> LowRankKernel:
    a, b = _factors(leaves, trunk, config)
    if "m" not in leaves:
        return _kernel(a, b, None, config)
    matrix = as_matrix(jax.lax.stop_gradient(w), b.shape[1])
    gain = magnitude.gain(squared_column_norms(matrix), overlap_of(a, matrix), a, b, leaves, config)
    return _kernel(a, b, gain, config)


def _factors(leaves: Tree, trunk: Tree, config: AdapterConfig) -> tuple[Array, Array]:
    if "w2a" in leaves:
        a, b = hypernetwork.emit_a(trunk, leaves["w2a"]), hypernetwork.emit_b(trunk, leaves["w2b"], len(leaves["m"]))
    else:
        a, b = leaves["a"], leaves["b"]
    return a, b * config.scale


def _kernel(a: Array, b: Array, gain: Array | None, config: AdapterConfig) -> LowRankKernel:
    return LowRankKernel(None, a, b, gain, dropout=config.dropout or 0.0)


def _block(module: str) -> str:
    """The name of the trunk that `module` shares with its siblings."""
    return parent(module) or "."


@jax.custom_jvp
def _known_to_equal(known: Array, computed: Array) -> Array:
    """`known`, with the derivative of `computed`, whose own value is then never needed."""
    return known


_known_to_equal.defjvp(lambda values, tangents: (values[0], tangents[1]))


def dora_magnitude(kernel: LowRankKernel) -> Array | None:
    """The magnitude with which plain DoRA has this kernel's gain: `m n / (n + tau)`."""
    if kernel.gain is None:
        return None
    return kernel.gain * norms_of(kernel)
