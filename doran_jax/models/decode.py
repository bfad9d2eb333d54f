"""The compiled decoding loop, with a key-value cache.

A prompt's beams share one cache row, as branches of a tree. Reordering beams then moves a mask, never the cache.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from doran_jax.mesh import replicate, shard_rows
from doran_jax.models.cache import Cache
from doran_jax.models.llama import Context, Llama
from doran_jax.models.matmul import wide
from doran_jax.models.search import NOTHING, Decoding, Search, extend_beams, extend_one, pick
from doran_jax.trees import Tree

PROMPT_MULTIPLE = 64
"""Prompts are padded to a multiple of this, which keeps the compiled shapes few."""


@functools.partial(jax.jit, static_argnums=(0, 1))
def decode(
    model: Llama,
    decoding: Decoding,
    params: Tree,
    prompts: Int[Array, "rows length"],
    stops: Int[Array, " stops"],
    seeds: Int[Array, "rows 2"],
) -> Int[Array, "rows steps"]:
    """Continues prompts that are padded on the left with NOTHING. Each result ends with its stop token, if any."""
    (rows, length), width, arch = prompts.shape, decoding.beams, model.arch
    slots = jnp.arange(length + decoding.max_new_tokens * width)
    first = (prompts == NOTHING).sum(1, keepdims=True)
    positions = jnp.where(slots < length, slots, length + (slots - length) // width) - first
    keys = jax.vmap(lambda seed: jax.random.fold_in(jax.random.key(seed[0]), seed[1]))(seeds)

    def run(tokens: Array, slot: Array, visible: Array, caches: list[Cache]) -> Any:
        context = Context(jax.lax.dynamic_slice_in_dim(positions, slot, tokens.shape[1], 1), positions, visible, slot)
        return model.apply({"params": params}, jnp.maximum(tokens, 0), context, caches, method=model.hidden)

    # Reading the prompts in chunks bounds memory and skips the padding that all of them share.
    chunk = PROMPT_MULTIPLE if rows <= 8 else PROMPT_MULTIPLE // 4

    def read_chunk(index: Array, state: Any) -> Any:
        slot = index * chunk
        visible = (slots >= first[..., None]) & (slots <= slot + jnp.arange(chunk)[:, None])
        hidden, caches = run(jax.lax.dynamic_slice_in_dim(prompts, slot, chunk, 1), slot, visible, state[1])
        return hidden[:, -1:], caches

    cache = shard_rows(Cache.empty((rows * arch.kv_heads, len(slots), arch.head_size), model.compute.dtype))
    unread = jnp.zeros((rows, 1, arch.width), wide(model.compute.dtype)), [cache] * arch.depth
    hidden, caches = jax.lax.fori_loop(first.min() // chunk, length // chunk, read_chunk, unread)

    def extend(search: Search, hidden: Array, step: Array) -> Search:
        logits = model.logits(params, hidden)
        if width > 1:
            return extend_beams(search, jnp.broadcast_to(logits, (rows, width, arch.vocabulary)), step, stops)
        return extend_one(search, logits, step, stops, keys, decoding)

    def next_token(state: Any) -> Any:
        step, search, visible, caches = state
        slot = length + step * width
        visible = pick(visible, search.parents) | (slots == slot + jnp.arange(width)[:, None])
        hidden, caches = run(search.live[:, :, step], slot, visible, caches)
        return step + 1, extend(search, hidden, step + 1), visible, caches

    def unfinished(state: Any) -> Array:
        return (state[0] + 1 < decoding.max_new_tokens) & ~state[1].done.all()

    search = extend(Search.start(first[:, 0] == length, decoding), hidden, jnp.int32(0))
    sees_prompt = jnp.broadcast_to((slots >= first[..., None]) & (slots < length), (rows, width, len(slots)))
    _, search, _, _ = jax.lax.while_loop(unfinished, next_token, (jnp.int32(0), search, sees_prompt, caches))
    return replicate(search.finished[:, 0])
