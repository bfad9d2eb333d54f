"""Rules for choosing the next tokens: greedy, sampled, or by beam search.

A rule keeps `width` continuations of each prompt. Given their logits, it returns the new search state.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from doran_jax.errors import require
from doran_jax.ops.workarounds import argmax

NOTHING = -1
"""Fills a sequence after its end."""


@dataclass(frozen=True)
class Decoding:
    """How text is generated."""

    max_new_tokens: int = 128
    beams: int = 1
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require(self.max_new_tokens > 0 and self.beams > 0, "--max-new-tokens and --beams must be above 0.")
        require(self.temperature >= 0, "--temperature must be 0 or more.")
        require(0 < self.top_p <= 1, "--top-p must be above 0 and at most 1.")
        require(self.top_k is None or self.top_k > 0, "--top-k must be above 0.")
        require(self.beams == 1 or not self.temperature, "Choose either --beams or --temperature.")
        require(self.temperature or (self.top_k, self.top_p) == (None, 1), "--top-k and --top-p need --temperature.")


class Search(NamedTuple):
    live: Int[Array, "rows width steps"]
    live_scores: Float[Array, "rows width"]
    parents: Int[Array, "rows width"]
    """Which continuation of the step before each live one extends."""
    finished: Int[Array, "rows width steps"]
    """Best first."""
    finished_scores: Float[Array, "rows width"]
    done: Bool[Array, " rows"]

    @classmethod
    def start(cls, done: Array, decoding: Decoding) -> "Search":
        empty = jnp.full((len(done), decoding.beams, decoding.max_new_tokens), NOTHING, jnp.int32)
        scores = jnp.full(empty.shape[:2], -jnp.inf, jnp.float32)
        return cls(empty, scores.at[:, 0].set(0), jnp.zeros(scores.shape, jnp.int32), empty, scores, done)


def sample(logits: Float[Array, "rows vocabulary"], step: Array, keys: Array, decoding: Decoding) -> Array:
    if not decoding.temperature:
        return argmax(logits)
    step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, step)
    return jax.vmap(jax.random.categorical)(step_keys, _truncate(logits / decoding.temperature, decoding))


def extend_one(search: Search, logits: Array, step: Array, stops: Array, keys: Array, decoding: Decoding) -> Search:
    token = sample(logits[:, 0], step, keys, decoding)
    tokens = search.live.at[:, 0, step].set(jnp.where(search.done, NOTHING, token).astype(jnp.int32))
    return search._replace(live=tokens, finished=tokens, done=search.done | jnp.isin(token, stops))


def _truncate(logits: Float[Array, "rows vocabulary"], decoding: Decoding) -> Array:
    """Keeps the `top_k` likeliest tokens, then the fewest of them whose probability reaches `top_p`."""
    if decoding.top_k is None and decoding.top_p == 1:
        return logits
    best = jax.lax.top_k(logits, min(decoding.top_k or logits.shape[1], logits.shape[1]))[0]
    probabilities = jax.nn.softmax(best)
    needed = jnp.cumsum(probabilities, axis=1) - probabilities < decoding.top_p
    return jnp.where(logits >= jnp.where(needed, best, jnp.inf).min(1, keepdims=True), logits, -jnp.inf)


def extend_beams(search: Search, logits: Array, step: Array, stops: Array) -> Search:
    """Beam search as transformers runs it by default: finished beams are ranked by mean log-probability."""
    rows, width, vocabulary = logits.shape
    totals = jax.nn.log_softmax(logits.astype(jnp.float32)) + search.live_scores[..., None]
    # Enough candidates that `width` of them go on even if every stop token is among the best.
    scores, flat = jax.lax.top_k(totals.reshape(rows, -1), (1 + len(stops)) * width)
    parents, token = jnp.divmod(flat, vocabulary)
    candidates = jnp.take_along_axis(search.live, parents[..., None], 1).at[:, :, step].set(token)
    ended = jnp.isin(token, stops) | (step + 1 == search.live.shape[2])

    finishing = ended & (jnp.arange(ended.shape[1]) < width) & ~search.done[:, None]
    ranked = jnp.concatenate([search.finished_scores, jnp.where(finishing, scores / (step + 1), -jnp.inf)], axis=1)
    finished_scores, best = jax.lax.top_k(ranked, width)
    finished = jnp.take_along_axis(jnp.concatenate([search.finished, candidates], axis=1), best[..., None], 1)

    live_scores, going = jax.lax.top_k(jnp.where(ended, -jnp.inf, scores), width)
    done = search.done | (live_scores[:, 0] / (step + 1) <= finished_scores[:, -1])
    live = jnp.take_along_axis(candidates, going[..., None], 1)
    return Search(live, live_scores, jnp.take_along_axis(parents, going, 1), finished, finished_scores, done)
