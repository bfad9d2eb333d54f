"""LLaMA, and its relatives Mistral, Qwen2 and Qwen3."""

from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from doran_jax.mesh import shard_rows
from doran_jax.models.dense import Dense
from doran_jax.models.extras import with_parallel_adapter, with_prefix
from doran_jax.models.rope import Rope, Rotation, rotate
from doran_jax.models.settings import Architecture, Compute
from doran_jax.models.stack import run_layer
from doran_jax.ops.attention import attend
from doran_jax.ops.backend import activation_type, wide
from doran_jax.ops.cache import Cache
from doran_jax.ops.embedding import Table, embed, unembed
from doran_jax.ops.mask import Mask, TreeMask
from doran_jax.trees import Tree


@dataclass(frozen=True)
class LlamaArchitecture(Architecture):
    vocabulary: int
    rope: Rope
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[int | None, ...]
    """For each layer, how many positions a token sees, if there is a limit."""


class Context(NamedTuple):
    """Where tokens stand and what they see. The keys are the tokens themselves, or the slots of a cache."""

    positions: Int[Array, "rows tokens"]
    key_positions: Int[Array, "rows keys"]
    mask: TreeMask | Bool[Array, "rows tokens keys"]
    slot: Int[Array, ""] | None = None
    """The first cache slot that these tokens are written to."""

    @classmethod
    def of_trees(cls, positions: Int[Array, "rows tokens"], subtree_end: Int[Array, "rows tokens"]) -> "Context":
        return cls(positions, positions, TreeMask(jnp.asarray(subtree_end), jnp.asarray(positions)))

    def within(self, window: int | None) -> Mask:
        if window is None:
            return self.mask
        if isinstance(self.mask, TreeMask):
            return self.mask._replace(position_end=self.key_positions + window)
        return self.mask & (self.positions[:, :, None] < self.key_positions[:, None, :] + window)


class RMSNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        exact = x.astype(wide(x.dtype))
        inverse_rms = jax.lax.rsqrt(jnp.mean(exact * exact, axis=-1, keepdims=True) + self.epsilon)
        return (exact * inverse_rms * scale).astype(x.dtype)


class Attention(nn.Module):
    arch: LlamaArchitecture
    compute: Compute

    @nn.compact
    def __call__(
        self, x: Array, rotation: Rotation, mask: Mask, cache: Cache | None, slot: Array | None
    ) -> tuple[Array, Cache | None]:
        arch, compute = self.arch, self.compute

        def project(name: str, heads: int) -> Array:
            y = Dense(heads * arch.head_size, arch.qkv_bias, compute.dtype, name=name)(x)
            return y.reshape(*rotation[0].shape[:2], heads, arch.head_size)

        q, k, v = project("q", arch.heads), project("k", arch.kv_heads), project("v", arch.kv_heads)
        if arch.qk_norm:
            q, k = RMSNorm(arch.norm_epsilon, name="q_norm")(q), RMSNorm(arch.norm_epsilon, name="k_norm")(k)
        q, k, v = rotate(q, rotation), rotate(k, rotation).swapaxes(1, 2), v.swapaxes(1, 2)
        dtype, kernel = compute.dtype, compute.attention
        if cache is not None and slot is not None:
            cache, k, v = cache.extend(k, v, slot)
            dtype, kernel = cache.reading_type(q.shape[1], dtype), "portable"
        out = attend(q, *with_prefix(self, k, v, mask), dtype, kernel).reshape(len(x), -1)
        return Dense(arch.width, arch.output_bias, compute.dtype, name="o")(out), cache


@jax.checkpoint  # Cheaper to recompute than to keep.
def swiglu(gate: Array, up: Array) -> Array:
    return nn.silu(gate) * up


class MLP(nn.Module):
    arch: LlamaArchitecture
    compute: Compute

    @nn.compact
    def __call__(self, x: Array) -> Array:
        arch, dtype = self.arch, self.compute.dtype
        gate = Dense(arch.mlp_width, arch.mlp_bias, dtype, name="gate")(x)
        up = Dense(arch.mlp_width, arch.mlp_bias, dtype, name="up")(x)
        return with_parallel_adapter(
            self, x, Dense(arch.width, arch.mlp_bias, dtype, name="down")(swiglu(gate, up)), dtype
        )


class Layer(nn.Module):
    arch: LlamaArchitecture
    compute: Compute

    @nn.compact
    def __call__(
        self, x: Array, rotation: Rotation, mask: Mask, cache: Cache | None, slot: Array | None
    ) -> tuple[Array, Cache | None]:
        normed = RMSNorm(self.arch.norm_epsilon, name="attention_norm")(x)
        attended, cache = Attention(self.arch, self.compute, name="attention")(normed, rotation, mask, cache, slot)
        x = x + attended
        return x + MLP(self.arch, self.compute, name="mlp")(RMSNorm(self.arch.norm_epsilon, name="mlp_norm")(x)), cache


class Llama(nn.Module):
    arch: LlamaArchitecture
    compute: Compute

    def __call__(self, tokens: Int[Array, "rows tokens"]) -> Float[Array, "rows tokens vocabulary"]:
        """Logits for ordinary sequences, one to a row."""
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        hidden, _ = self.hidden(tokens, Context.of_trees(positions, jnp.full(tokens.shape, tokens.shape[1])))
        return self.logits(self.variables["params"], hidden)

    @nn.compact
    def hidden(
        self, tokens: Int[Array, "rows tokens"], context: Context, caches: list[Cache] | None = None
    ) -> tuple[Float[Array, "rows tokens width"], list[Cache]]:
        arch, dtype = self.arch, activation_type(self.compute.dtype)
        table = nn.initializers.normal(0.02), (arch.vocabulary, arch.width)
        # Between attentions, all rows' tokens are one list.
        x = embed(self.param("embedding", *table), tokens.reshape(-1), dtype)
        if not arch.tied:
            self.param("unembedding", *table)
        rotation = arch.rope.rotation(context.positions, arch.head_size, wide(dtype))
        layer, written = Layer(arch, self.compute, parent=None), []
        for index, window in enumerate(arch.windows):
            cache = caches[index] if caches else None
            x, cache = run_layer(self, index, layer, x, rotation, context.within(window), cache, context.slot)
            written.append(cache)
        return RMSNorm(arch.norm_epsilon, name="norm")(x).reshape(*tokens.shape, -1), written

    @nn.nowrap
    def empty_caches(self, rows: int, slots: int) -> list[Cache]:
        heads, size = rows * self.arch.kv_heads, self.arch.head_size
        return shard_rows([Cache.empty(heads, slots, size, self.compute.dtype) for _ in range(self.arch.depth)])

    @nn.nowrap
    def unembedding(self, params: Tree) -> Table:
        return params["embedding" if self.arch.tied else "unembedding"]

    @nn.nowrap
    def logits(self, params: Tree, hidden: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        return unembed(self.unembedding(params), hidden, self.compute.dtype)
