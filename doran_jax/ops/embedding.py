"""Reading an embedding table, which is an array or `TrainedRows`, in both directions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from doran_jax.ops.backend import wide
from doran_jax.ops.matmul import matmul
from doran_jax.structs import TrainedRows

Table = Float[Array, "vocabulary width"] | TrainedRows


def embed(table: Table, tokens: Int[Array, " tokens"], dtype: Any) -> Float[Array, "tokens width"]:
    if not isinstance(table, TrainedRows):
        return jnp.asarray(table)[tokens].astype(dtype)
    is_trained, row = find_rows(table, tokens)
    frozen = embed(jax.lax.stop_gradient(table.w), tokens, dtype)
    return jnp.where(is_trained[:, None], embed(table.rows, row, dtype), frozen)


def unembed(table: Table, hidden: Float[Array, "... width"], dtype: Any) -> Float[Array, "... vocabulary"]:
    """The logits, `hidden @ table.T`."""
    if not isinstance(table, TrainedRows):
        return matmul(hidden, table.T, dtype, wide(dtype))
    frozen = unembed(jax.lax.stop_gradient(table.w), hidden, dtype)
    return frozen.at[..., np.array(table.ids)].set(unembed(table.rows, hidden, dtype))


def find_rows(
    table: TrainedRows, tokens: Int[Array, "*tokens"]
) -> tuple[Bool[Array, "*tokens"], Int[Array, "*tokens"]]:
    """Whether each token has a trained row, and which."""
    matches = tokens[..., None] == jnp.array(table.ids)
    return matches.any(-1), matches.argmax(-1)
