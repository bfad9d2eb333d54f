"""LLaMA. Its relatives, such as Mistral, Qwen, Gemma and Phi, are settings of it."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from doran_jax.models.context import Context
from doran_jax.models.dense import Dense
from doran_jax.models.extras import with_parallel_adapter, with_prefix
from doran_jax.models.rope import Rope, Rotation, rotate
from doran_jax.models.settings import Architecture, Compute, Footprint
from doran_jax.models.stack import run_layer
from doran_jax.ops.attention import attend
from doran_jax.ops.backend import activation_type, wide
from doran_jax.ops.cache import Cache
from doran_jax.ops.embedding import Table, embed, unembed
from doran_jax.trees import Tree


@dataclass(frozen=True, kw_only=True)
class LlamaArchitecture(Architecture):
    vocabulary: int
    tied: bool
    rope: Rope
    windows: tuple[int | None, ...]
    """For each layer, how many positions a token sees, if there is a limit."""
    # The rest are what relatives change.
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sliding_rope: Rope | None = None
    """For the layers that have a window."""
    unrotated: tuple[int, ...] = ()
    """The layers without RoPE."""
    norm_offset: float = 0.0
    """Added to each norm's scale."""
    branch_norms: bool = False
    """Whether the outputs of attention and the MLP are normalised too."""
    output_gate: bool = False
    activation: Literal["silu", "gelu"] = "silu"
    embedding_scale: float = 1.0
    query_scale: float = 1.0

    def rope_of(self, layer: int) -> Rope | None:
        if layer in self.unrotated:
            return None
        return self.sliding_rope if self.sliding_rope and self.windows[layer] else self.rope

    def shares_prefixes(self, length: int) -> bool:
        """Whether, in sequences of up to `length` tokens, a token's result depends on its ancestors' keys alone."""
        return length <= self.rope.switch_length

    def reusable(self, cached: int, shared: int, length: int) -> int:
        """Of a cached sequence that has `shared` tokens in common with one of `length`, how many need no new pass."""
        return shared if (cached > self.rope.switch_length) == (length > self.rope.switch_length) else 0

    @property
    def footprint(self) -> Footprint:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        read_later = ("v", "gate", "up", *("q", "k") * self.qk_norm, *("o", "down") * self.branch_norms)
        return Footprint(
            residual=self.width * (4 if self.branch_norms else 2),
            mlp=2 * self.mlp_width,
            attention=(queries + keys) * self.qk_norm + queries * self.output_gate,
            kept_outputs=read_later,
        )


class RMSNorm(nn.Module):
    epsilon: float
    offset: float = 0.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        exact = x.astype(wide(x.dtype))
        inverse_rms = jax.lax.rsqrt(jnp.mean(exact * exact, axis=-1, keepdims=True) + self.epsilon)
        return (exact * inverse_rms * (scale + self.offset if self.offset else scale)).astype(x.dtype)


def rms_norm(arch: LlamaArchitecture, name: str, x: Array) -> Array:
    return RMSNorm(arch.norm_epsilon, arch.norm_offset, name=name)(x)


class Attention(nn.Module):
    arch: LlamaArchitecture
    compute: Compute

    @nn.compact
    def __call__(self, x: Array, context: Context, rotation: Rotation | None, cache: Cache | None) -> tuple[Array, Any]:
        arch, compute = self.arch, self.compute

        def project(name: str, heads: int) -> Array:
            y = Dense(heads * arch.head_size, arch.qkv_bias, compute.dtype, name=name)(x)
            return y.reshape(*context.positions.shape, heads, arch.head_size)

        q, k, v = project("q", arch.heads), project("k", arch.kv_heads), project("v", arch.kv_heads)
        if arch.qk_norm:
            q, k = rms_norm(arch, "q_norm", q), rms_norm(arch, "k_norm", k)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        dtype, kernel = compute.dtype, compute.attention
        if cache is not None and context.slot is not None:
            cache, k, v = cache.extend(k, v, context.slot)
            dtype, kernel = cache.reading_type(q.shape[1], dtype), "portable"
        out = attend(q * arch.query_scale, *with_prefix(self, k, v, context.mask), dtype, kernel)
        if arch.output_gate:
            out = gated("sigmoid", project("gate", arch.heads), out)
        return Dense(arch.width, arch.output_bias, compute.dtype, name="o")(out.reshape(len(x), -1)), cache


@functools.partial(jax.checkpoint, static_argnums=0)  # Cheaper to recompute than to keep.
def gated(activation: str, gate: Array, x: Array) -> Array:
    """`activation` names a function of `jax.nn`, whose `gelu` is the one with tanh."""
    return getattr(jax.nn, activation)(gate) * x


class GatedMLP(nn.Module):
    hidden: int
    use_bias: bool
    activation: str
    dtype: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        gate = Dense(self.hidden, self.use_bias, self.dtype, name="gate")(x)
        up = Dense(self.hidden, self.use_bias, self.dtype, name="up")(x)
        y = Dense(x.shape[-1], self.use_bias, self.dtype, name="down")(gated(self.activation, gate, up))
        return with_parallel_adapter(self, x, y, self.dtype)


class Layer(nn.Module):
    arch: LlamaArchitecture
    compute: Compute

    @nn.nowrap
    def mixer(self) -> nn.Module:
        return Attention(self.arch, self.compute, name="attention")

    @nn.compact
    def __call__(self, x: Array, context: Context, rotation: Rotation | None, cache: Any) -> tuple[Array, Any]:
        arch = self.arch
        y, cache = self.mixer()(rms_norm(arch, "attention_norm", x), context, rotation, cache)
        x = x + (rms_norm(arch, "attention_output_norm", y) if arch.branch_norms else y)
        mlp = GatedMLP(arch.mlp_width, arch.mlp_bias, arch.activation, self.compute.dtype, name="mlp")
        y = mlp(rms_norm(arch, "mlp_norm", x))
        return x + (rms_norm(arch, "mlp_output_norm", y) if arch.branch_norms else y), cache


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
        self, tokens: Int[Array, "rows tokens"], context: Context, caches: list[Any] | None = None
    ) -> tuple[Float[Array, "rows tokens width"], list[Any]]:
        arch, dtype = self.arch, activation_type(self.compute.dtype)
        table = nn.initializers.normal(0.02), (arch.vocabulary, arch.width)
        # Between attentions, all rows' tokens are one list.
        x = embed(self.param("embedding", *table), tokens.reshape(-1), dtype)
        x *= float(jnp.dtype(self.compute.dtype).type(arch.embedding_scale))  # Gemma was trained with it rounded.
        if not arch.tied:
            self.param("unembedding", *table)
        ropes = [arch.rope_of(index) for index in range(arch.depth)]
        rotations = {
            rope: rope and rope.rotation(context.positions, context.lengths, arch.head_size, wide(dtype))
            for rope in dict.fromkeys(ropes)
        }
        written = []
        for index, (window, rope) in enumerate(zip(arch.windows, ropes, strict=True)):
            cache = caches[index] if caches else None
            x, cache = run_layer(self, index, self.layer(index), x, context.within(window), rotations[rope], cache)
            written.append(cache)
        return rms_norm(arch, "norm", x).reshape(*tokens.shape, -1), written

    @nn.nowrap
    def layer(self, index: int) -> Layer:
        return Layer(self.arch, self.compute, parent=None)

    @nn.nowrap
    def empty_caches(self, rows: int, slots: int) -> list[Any]:
        heads, size = rows * self.arch.kv_heads, self.arch.head_size
        return [Cache.empty(heads, slots, size, self.compute.dtype) for _ in range(self.arch.depth)]

    @nn.nowrap
    def unembedding(self, params: Tree) -> Table:
        return params["embedding" if self.arch.tied else "unembedding"]

    @nn.nowrap
    def logits(self, params: Tree, hidden: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        return unembed(self.unembedding(params), hidden, self.compute.dtype)
