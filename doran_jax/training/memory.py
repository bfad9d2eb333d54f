"""An estimate of a device's peak memory in training, from shapes alone."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from doran_jax.adapters.masking import trainable
from doran_jax.models.llama import LlamaArchitecture
from doran_jax.models.settings import Architecture
from doran_jax.ops.attention import bands
from doran_jax.ops.capacity import RUNTIME_BYTES
from doran_jax.ops.cross_entropy import chunk_size
from doran_jax.training.sharding import bytes_per_device
from doran_jax.trees import Tree


@dataclass(frozen=True)
class MemoryModel:
    arch: Architecture
    dtype: str
    mesh: AbstractMesh
    fixed: dict[str, int]

    @classmethod
    def of(cls, arch: Architecture, dtype: str, mesh: AbstractMesh, base: Tree, adapter: Tree) -> "MemoryModel":
        trained = bytes_per_device(trainable(adapter), mesh)
        fixed = {
            "weights": bytes_per_device(base, mesh),
            "adapter": bytes_per_device(adapter, mesh),
            "optimizer": 2 * trained,
            # The running sum, one micro-batch's part of it, and the factors that both are gradients of.
            "gradients": 3 * trained,
            # One weight, gathered and repacked for its product.
            "scratch": 3 * max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(base)),
            "runtime": RUNTIME_BYTES,
        }
        return cls(arch, dtype, mesh, fixed)

    def estimate(self, rows: int, length: int, remat: bool) -> dict[str, int]:
        """Bytes by purpose, for `rows` rows on each device."""
        arch, operand, tensor = self.arch, jnp.dtype(self.dtype).itemsize, self.mesh.shape["tensor"]
        keys_seen = sum((band.stop - band.start) * band.keys for band in bands(length, length, True)) / length
        scores = arch.heads * keys_seen / tensor
        projections = (arch.heads + arch.kv_heads) * arch.head_size
        # Bytes per token: what a layer keeps for the backward pass, and what it needs only while it runs.
        is_text = isinstance(arch, LlamaArchitecture)
        mlp = (12 if is_text else 6) * arch.mlp_width  # A gated MLP has two hidden vectors.
        kept = 12 * arch.width + (mlp + (4 + operand) * projections) / tensor + operand * scores
        passing = 8 * arch.mlp_width / tensor + 8 * scores
        layers = arch.depth * 4 * arch.width + kept if remat else arch.depth * kept
        mask = 4 * length * arch.heads / arch.kv_heads * is_text
        logits = ((8 + operand) * chunk_size(32000) + 16 * arch.width) * is_text
        return self.fixed | {"activations": int(rows * length * (layers + passing + mask + logits))}
