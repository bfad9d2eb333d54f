"""The gated delta rule (Yang et al., 2025), a chunk of tokens at a time.

Token by token, it is `S = decay * S`, then `S += k (strength * (v - k S))`, and the output is `q S`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from doran_jax.ops.matmul import contract

CHUNK = 64


def delta_rule(
    q: Float[Array, "rows tokens heads key"],
    k: Float[Array, "rows tokens heads key"],
    v: Float[Array, "rows tokens heads value"],
    log_decay: Float[Array, "rows tokens heads"],
    strength: Float[Array, "rows tokens heads"],
    starts: Bool[Array, "rows tokens"],
    state: Float[Array, "rows heads key value"],
    dtype: Any,
) -> tuple[Float[Array, "rows tokens heads value"], Float[Array, "rows heads key value"]]:
    """The outputs and the last state. Where a sequence `starts`, the state is zero. Products take `dtype`."""
    rows, tokens = starts.shape
    size = min(CHUNK, tokens)
    product = functools.partial(contract, dtype=dtype)

    def chunked(x: Array) -> Array:
        """To `[chunks, rows, heads, size, ...]`. Padding neither decays the state nor writes to it."""
        x = jnp.pad(x, [(0, 0), (0, -tokens % size)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(rows, -1, size, *x.shape[2:]), (1, 3), (0, 2))

    q, k, v, log_decay, strength, starts = map(chunked, (q, k, v, log_decay, strength, starts[..., None]))
    sequence, total = starts.cumsum(-1), log_decay.cumsum(-1)
    mask = (sequence[..., :, None] == sequence[..., None, :]) & jnp.tri(size, dtype=bool)
    # What is left at each token of what another wrote, and of the state that the chunk began with.
    between = jnp.exp(jnp.where(mask, total[..., :, None] - total[..., None, :], -jnp.inf))
    from_state = jnp.where(sequence == 0, jnp.exp(total), 0)

    # Each write depends on those before it. One triangular system gives them all.
    system = product("...ik,...jk->...ij", k, k) * between * strength[..., None]
    identity = jnp.broadcast_to(jnp.eye(size, dtype=system.dtype), system.shape)
    with jax.default_matmul_precision("highest"):
        inverse = jax.lax.linalg.triangular_solve(system, identity, left_side=True, lower=True, unit_diagonal=True)
    to_writes = inverse * strength[..., None, :]
    reads = product("...ik,...jk->...ij", q, k) * between

    def step(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, to_writes, reads, from_state, to_end = chunk
        errors = v - product("...ik,...kv->...iv", k, state) * from_state[..., None]
        writes = product("...ij,...jv->...iv", to_writes, errors)
        out = product("...ik,...kv->...iv", q, state) * from_state[..., None]
        out += product("...ij,...jv->...iv", reads, writes)
        written = product("...jk,...jv->...kv", k, writes * to_end[..., None])
        return state * from_state[..., -1, None, None] + written, out

    state, out = jax.lax.scan(step, state, (q, k, v, to_writes, reads, from_state, between[..., -1, :]))
    return jnp.moveaxis(out, (0, 2), (1, 3)).reshape(rows, -1, *out.shape[2::2])[:, :tokens], state
