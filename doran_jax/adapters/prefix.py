"""Prefix tuning (Li and Liang, 2021): `rank` trained keys and values in each attention block."""

import jax
from jaxtyping import Array

from doran_jax.adapters.targets import Weights, blocks_of_our_models, matrix_shape
from doran_jax.config import AdapterConfig
from doran_jax.structs import PrefixKV
from doran_jax.trees import Tree, parent


def init(key: Array, weights: Weights, config: AdapterConfig) -> Tree:
    prefixes = {}
    for index, module in enumerate(blocks_of_our_models(weights, "attention/k", config)):
        shape = (2, config.r, matrix_shape(weights, module, config)[1])
        keys, values = 0.02 * jax.random.normal(jax.random.fold_in(key, index), shape)
        prefixes[parent(module)] = {"keys": keys, "values": values}
    return {"prefixes": prefixes}


def emit(weights: Weights, adapter: Tree, config: AdapterConfig) -> dict[str, PrefixKV]:
    return {f"{block}/memory": PrefixKV(**leaves) for block, leaves in adapter["prefixes"].items()}
