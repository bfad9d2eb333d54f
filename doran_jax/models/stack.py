"""Runs a model's layers, unrolled but traced once.

`scan` is no alternative: on a CPU it converts whole stacks of bfloat16 weights to float32.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array

from doran_jax.mesh import shard_rows
from doran_jax.ops.workarounds import rematerialised
from doran_jax.trees import Tree


def run_layer(model: nn.Module, index: int, layer: nn.Module, x: Array, *inputs: Any) -> Any:
    """Calls an unbound `layer` with the parameters that `model` holds under `layers_<index>`."""
    name = f"layers_{index}"
    if model.is_initializing():
        model.put_variable("params", name, _init(layer, model.make_rng("params"), x, *inputs))
    return _apply(layer, model.get_variable("params", name), x, *inputs)


@functools.partial(jax.jit, static_argnums=0)
def _init(layer: nn.Module, key: Array, *inputs: Any) -> Tree:
    return layer.init(key, *inputs)["params"]


@functools.partial(jax.jit, static_argnums=0)
def _apply(layer: nn.Module, params: Tree, x: Array, *inputs: Any) -> Any:
    def call(x: Array, params: Tree, *inputs: Any) -> Any:
        return layer.apply({"params": params}, shard_rows(x), *inputs)

    return rematerialised(call, x, params, *inputs) if layer.compute.remat else call(x, params, *inputs)
