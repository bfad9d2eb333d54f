"""Gated DeltaNet, and Qwen3.5's decoder, in which it takes the place of most attention layers."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from doran_jax.models.context import Context
from doran_jax.models.dense import Dense
from doran_jax.models.llama import Layer, Llama, LlamaArchitecture, RMSNorm, gated
from doran_jax.models.settings import Compute, Footprint
from doran_jax.ops.backend import activation_type, wide
from doran_jax.ops.delta_rule import CHUNK, delta_rule

SEGMENT = 4 * CHUNK


@dataclass(frozen=True, kw_only=True)
class HybridArchitecture(LlamaArchitecture):
    recurrent: tuple[bool, ...]
    """Which layers are Gated DeltaNet. The rest are of those layers."""
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int
    """Of the causal convolution."""

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def shares_prefixes(self, length: int) -> bool:
        """A state runs along the row, and cannot branch."""
        return False

    def reusable(self, cached: int, shared: int, length: int) -> int:
        return shared if shared == cached else 0

    @property
    def footprint(self) -> Footprint:
        values = self.value_heads * self.value_size
        matrices = values * self.key_size
        return super().footprint._replace(
            recurrent_share=sum(self.recurrent) / self.depth,
            recurrent=2 * self.channels + 3 * values + 2 * matrices // SEGMENT,
            recurrent_working=4 * (8 * self.channels + 24 * values + 7 * matrices // CHUNK),
            recurrent_span=SEGMENT,
        )


@struct.dataclass
class State:
    """What decoding carries in place of a key-value cache. Its size does not grow."""

    recent: Float[Array, "sequences taps-1 channels"]
    """The convolution's last inputs."""
    matrix: Float[Array, "sequences heads key value"]

    @classmethod
    def empty(cls, arch: HybridArchitecture, sequences: int, dtype: str) -> "State":
        recent = jnp.zeros((sequences, arch.taps - 1, arch.channels), activation_type(dtype))
        return cls(recent, jnp.zeros((sequences, arch.value_heads, arch.key_size, arch.value_size), wide(dtype)))

    def branched(self, slots: int, branches: int) -> "State":
        return jax.tree.map(lambda x: x.repeat(branches, axis=0), self)

    def reordered(self, parents: Int[Array, "prompts beams"]) -> "State":
        def by_parent(x: Array) -> Array:
            return jax.vmap(lambda beams, order: beams[order])(x.reshape(*parents.shape, -1), parents).reshape(x.shape)

        return jax.tree.map(by_parent, self)


class DeltaNet(nn.Module):
    arch: HybridArchitecture
    compute: Compute

    @nn.compact
    def __call__(self, x: Array, context: Context, rotation: Any, state: State | None) -> tuple[Array, State | None]:
        arch, dtype = self.arch, self.compute.dtype
        keys, values = arch.key_heads * arch.key_size, arch.value_heads * arch.value_size
        # In decoding, each beam of a row is a sequence of its own.
        start = state or State.empty(arch, len(context.positions), dtype)
        positions = context.positions.reshape(len(start.matrix), -1)
        counts = jnp.full(len(positions), positions.shape[1]) if context.counts is None else context.counts

        def project(name: str, features: int) -> Array:
            return Dense(features, False, dtype, name=name)(x).reshape(*positions.shape, features)

        inputs = jnp.concatenate([project("q", keys), project("k", keys), project("v", values)], axis=-1)
        weights = self.param("convolution", nn.initializers.normal(), (arch.channels, 1, arch.taps))
        log_rate = self.param("log_rate", nn.initializers.zeros, (arch.value_heads,))
        bias = self.param("time_step_bias", nn.initializers.ones, (arch.value_heads,))
        log_decay = -jnp.exp(log_rate) * jax.nn.softplus(project("time_step", arch.value_heads) + bias)
        strength = jax.nn.sigmoid(project("strength", arch.value_heads).astype(log_decay.dtype))
        is_real = jnp.arange(positions.shape[1]) < counts[:, None]
        end, out = _mix(arch, weights, start, Tokens(inputs, log_decay, strength, positions, is_real))
        out = gated("silu", project("gate", values).reshape(out.shape), RMSNorm(arch.norm_epsilon, name="norm")(out))
        return Dense(arch.width, False, dtype, name="o")(out.reshape(len(x), values)), state and end


class Tokens(NamedTuple):
    """What the recurrence reads. Zeros stand for padding, which leaves the state as it is."""

    inputs: Float[Array, "sequences tokens channels"]
    log_decay: Float[Array, "sequences tokens heads"]
    strength: Float[Array, "sequences tokens heads"]
    positions: Int[Array, "sequences tokens"]
    is_real: Bool[Array, "sequences tokens"]


def _mix(arch: HybridArchitecture, weights: Array, state: State, tokens: Tokens) -> tuple[State, Array]:
    """A segment at a time, each recomputed in the backward pass: what it would keep is 50 times its inputs."""
    segment = jax.checkpoint(functools.partial(_mix_segment, arch, weights))
    sequences, length = tokens.positions.shape
    if length <= SEGMENT:
        return segment(state, tokens)

    def in_segments(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % SEGMENT)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(sequences, -1, SEGMENT, *x.shape[2:]).swapaxes(0, 1)

    state, out = jax.lax.scan(segment, state, jax.tree.map(in_segments, tokens))
    return state, out.swapaxes(0, 1).reshape(sequences, -1, *out.shape[3:])[:, :length]


def _mix_segment(
    arch: HybridArchitecture, weights: Float[Array, "channels 1 taps"], state: State, tokens: Tokens
) -> tuple[State, Float[Array, "sequences tokens heads value"]]:
    inputs, log_decay, strength, positions, is_real = tokens
    history = jnp.concatenate([state.recent, inputs], axis=1)
    keys = arch.key_heads * arch.key_size
    q, k, v = jnp.split(jax.nn.silu(_convolve(history, weights[:, 0], positions)), [keys, 2 * keys], axis=-1)
    q, k = (_unit_heads(x, arch) for x in (q, k))
    v = v.reshape(*positions.shape, arch.value_heads, arch.value_size)
    gates = log_decay * is_real[..., None], strength * is_real[..., None]
    starts = (positions == 0) & is_real
    out, matrix = delta_rule(q * arch.key_size**-0.5, k, v, *gates, starts, state.matrix, inputs.dtype)
    recent = jax.vmap(lambda row, real: jax.lax.dynamic_slice_in_dim(row, real.sum(), arch.taps - 1))(history, is_real)
    return State(recent, matrix), out.astype(inputs.dtype)


def _convolve(history: Array, weights: Float[Array, "channels taps"], positions: Array) -> Array:
    """Causal, channel by channel. No tap reaches back past the start of its own sequence."""
    taps, tokens = weights.shape[1], positions.shape[1]
    total = jnp.zeros((), wide(history.dtype))
    for tap in range(taps):
        reaches = positions[..., None] >= taps - 1 - tap
        total += jnp.where(reaches, history[:, tap : tap + tokens], 0) * weights[:, tap].astype(total.dtype)
    return total


def _unit_heads(x: Array, arch: HybridArchitecture) -> Array:
    """With one copy for each value head that shares it."""
    x = x.reshape(*x.shape[:2], arch.key_heads, arch.key_size)
    unit = x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
    return unit.repeat(arch.value_heads // arch.key_heads, axis=2)


class RecurrentLayer(Layer):
    arch: HybridArchitecture

    @nn.nowrap
    def mixer(self) -> nn.Module:
        return DeltaNet(self.arch, self.compute, name="delta_net")


class Hybrid(Llama):
    arch: HybridArchitecture

    @nn.nowrap
    def layer(self, index: int) -> Layer:
        return (RecurrentLayer if self.arch.recurrent[index] else Layer)(self.arch, self.compute, parent=None)

    @nn.nowrap
    def empty_caches(self, rows: int, slots: int) -> list[Any]:
        pairs = zip(self.arch.recurrent, super().empty_caches(rows, slots), strict=True)
        return [State.empty(self.arch, rows, self.compute.dtype) if is_state else cache for is_state, cache in pairs]
