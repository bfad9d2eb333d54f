"""The compiled decoding loop, with a key-value cache.

A cache row holds a few prompts as a prefix tree, and their beams grow from it as branches. A shared prefix is then read
and stored once, and reordering beams moves a mask, never the cache. A model that shares no prefixes has one
prompt in a row.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from doran_jax.mesh import replicate, shard_rows
from doran_jax.models.context import Context
from doran_jax.models.llama import Llama
from doran_jax.models.sampling import Decoding, Search, extend_beams, extend_one, sample
from doran_jax.ops.backend import activation_type
from doran_jax.ops.cache import Cache
from doran_jax.ops.mask import ancestors
from doran_jax.trees import Tree, count_bytes

PROMPT_MULTIPLE = 64
"""Rows are padded to a multiple of this, which keeps the compiled shapes few."""


def decoding_bytes(model: Llama, length: int, decoding: Decoding) -> int:
    """A device's memory for each prompt of `length` tokens: its cache before and after it grows, and its logits."""
    arch = model.arch
    slots = length + decoding.beams * decoding.max_new_tokens
    before = jax.eval_shape(lambda: model.empty_caches(1, length))
    caches = count_bytes([before, jax.eval_shape(lambda: _branched(model.empty_caches(1, 1), slots, decoding.beams))])
    prompt_chunk = 16 * PROMPT_MULTIPLE * (arch.mlp_width + arch.heads * length)
    return caches + prompt_chunk + 16 * decoding.beams * arch.vocabulary


@functools.partial(jax.jit, static_argnums=(0, 1))
def decode(
    model: Llama,
    decoding: Decoding,
    params: Tree,
    forest: tuple[Int[Array, "rows length"], Int[Array, "rows length"], Int[Array, "rows length"]],
    ends: Int[Array, "rows places"],
    seeds: Int[Array, "rows places 2"],
    budgets: Int[Array, "rows places"],
    stops: Int[Array, " stops"],
) -> Int[Array, "rows*places steps"]:
    """Continues the prompts that end at `ends`, or -1 for none. Each result ends with its stop token, if any.

    `forest` is the `tokens`, `positions` and `subtree_end` of packed rows.
    """
    prompts, positions, subtree_end = forest
    rows, length = prompts.shape
    arch = model.arch
    beams = decoding.beams
    branches = ends.shape[1] * beams
    # After the prompts, each step takes one slot for each branch.
    last_positions = jnp.take_along_axis(positions, ends, 1)
    lengths = jnp.where(ends < 0, 0, last_positions + 1).max(1, keepdims=True)
    depths = last_positions.repeat(beams, 1)[:, None] + 1 + jnp.arange(decoding.max_new_tokens)[:, None]
    positions = jnp.concatenate([positions, depths.reshape(rows, -1)], axis=1)
    slots = jnp.arange(positions.shape[1])
    keys = jax.vmap(_key)(*seeds.reshape(-1, 2).T)

    def run(tokens: Array, slot: Array, mask: Bool[Array, "rows tokens slots"], caches: Any, counts: Any = None) -> Any:
        token_positions = jax.lax.dynamic_slice_in_dim(positions, slot, tokens.shape[1], 1)
        context = Context(token_positions, positions[:, : mask.shape[2]], mask, lengths, slot, counts)
        return model.apply({"params": params}, jnp.maximum(tokens, 0), context, caches, method=model.hidden)

    # Reading the prompts in chunks bounds memory and skips the padding that all rows share.
    chunk = PROMPT_MULTIPLE if rows <= 16 else PROMPT_MULTIPLE // 4

    def read_chunk(index: Array, state: Any) -> Any:
        (last, caches), slot = state, index * chunk
        mask = ancestors(slot + jnp.arange(chunk), subtree_end)
        counts = jnp.clip(ends.max(1) + 1 - slot, 0, chunk)
        hidden, caches = run(jax.lax.dynamic_slice_in_dim(prompts, slot, chunk, 1), slot, mask, caches, counts)
        at_ends = jnp.take_along_axis(hidden, (ends % chunk)[..., None], 1)
        return jnp.where((ends // chunk == index)[..., None], at_ends, last), caches

    unread = (
        jnp.zeros((*ends.shape, arch.width), activation_type(model.compute.dtype)),
        shard_rows(model.empty_caches(rows, length)),
    )
    hidden, caches = jax.lax.fori_loop(0, ends.max() // chunk + 1, read_chunk, unread)

    def extend(search: Search, hidden: Array, step: Array) -> Search:
        logits = model.logits(params, hidden).reshape(ends.size, -1, arch.vocabulary)
        if beams > 1:
            return extend_beams(search, jnp.broadcast_to(logits, (ends.size, beams, arch.vocabulary)), step, stops)
        search = extend_one(search, logits, step, stops, keys, decoding)
        return search._replace(done=search.done | (step + 1 >= budgets.reshape(-1)))

    def next_token(state: Any) -> Any:
        step, search, mask, caches = state
        slot = length + step * branches
        inherited = jnp.take_along_axis(mask.reshape(ends.size, beams, -1), search.parents[..., None], 1)
        mask = inherited.reshape(mask.shape) | (slots == slot + jnp.arange(branches)[:, None])
        caches = [cache.reordered(search.parents) for cache in caches] if beams > 1 else caches
        hidden, caches = run(search.live[:, :, step].reshape(rows, branches), slot, mask, caches)
        return step + 1, extend(search, hidden, step + 1), mask, caches

    def unfinished(state: Any) -> Array:
        return (state[0] + 1 < decoding.max_new_tokens) & ~state[1].done.all()

    search = extend(Search.start(ends.reshape(-1) < 0, decoding), hidden, jnp.int32(0))
    sees_prompt = ancestors(ends.repeat(beams, 1), jnp.pad(subtree_end, ((0, 0), (0, len(slots) - length))))
    caches = _branched(caches, len(slots), beams)
    _, search, _, _ = jax.lax.while_loop(unfinished, next_token, (jnp.int32(0), search, sees_prompt, caches))
    return replicate(search.finished[:, 0])


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def advance(
    model: Llama,
    decoding: Decoding,
    slots: int,
    params: Tree,
    caches: list[Cache],
    tokens: Int[Array, "rows tokens"],
    counters: Int[Array, " 4"],
) -> tuple[Int[Array, ""], list[Cache]]:
    """Reads a part of one sequence, which every row repeats, and chooses a token as `decode` would after its end.

    `counters` are the part's first slot, the sequence's length, the seed, and the step of the answer.
    """
    slot, length, _, step = counters.astype(jnp.int32)
    rows, size = tokens.shape
    positions = jnp.broadcast_to(slot + jnp.arange(size), tokens.shape)
    key_positions = jnp.broadcast_to(jnp.arange(slots), (rows, slots))
    mask, count = key_positions[:, None] <= positions[..., None], jnp.minimum(length - slot, size)
    context = Context(positions, key_positions, mask, jnp.full((rows, 1), length), slot, jnp.full(rows, count))
    hidden, written = model.apply({"params": params}, tokens, context, caches, method=model.hidden)
    logits = model.logits(params, hidden[:, count - 1])
    return replicate(sample(logits[:1], step, _key(counters[2], 0)[None], decoding)[0]), shard_rows(written)


def _branched(caches: list[Any], slots: int, beams: int) -> list[Any]:
    return [cache.branched(slots, beams) for cache in caches]


def _key(seed: Array, prompt_number: Array | int) -> Array:
    return jax.random.fold_in(jax.random.key(seed), prompt_number)
