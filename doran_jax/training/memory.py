"""An estimate of a device's peak memory, from shapes alone. `benchmarks.cuda_compiler` sets it beside XLA's figure."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from doran_jax.adapters.masking import trainable
from doran_jax.mesh import ROW_AXES
from doran_jax.models.llama import LlamaArchitecture
from doran_jax.models.settings import Architecture
from doran_jax.ops import backend
from doran_jax.ops.attention import bands, stores_weights
from doran_jax.ops.cross_entropy import chunk_size
from doran_jax.structs import LowRankKernel
from doran_jax.training.sharding import bytes_per_device
from doran_jax.trees import Tree, by_path


@dataclass(frozen=True)
class MemoryModel:
    arch: Architecture
    dtype: str
    mesh: AbstractMesh
    base: Tree
    adapter: Tree
    emitted: dict[str, Any]

    @property
    def is_text(self) -> bool:
        return isinstance(self.arch, LlamaArchitecture)

    @property
    def shards(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in ROW_AXES)

    @functools.cached_property
    def fixed(self) -> dict[str, int]:
        """Bytes by purpose, of all that does not grow with the micro-batch."""
        emitted = bytes_per_device(self.emitted, self.mesh)
        largest_weight = max(leaf.size * leaf.dtype.itemsize for leaf in by_path(self.base["layers_0"]).values())
        return {
            "weights": bytes_per_device(self.base, self.mesh),
            "adapter": bytes_per_device(self.adapter, self.mesh) + emitted,
            "optimizer": 2 * bytes_per_device(trainable(self.adapter), self.mesh),
            # The running sum, and one micro-batch's part of it.
            "gradients": 2 * (emitted + self._whole_bytes),
            # Weights that are gathered, dequantized or repacked for their products.
            "scratch": 3 * largest_weight,
            "runtime": backend.current().runtime_bytes,
        }

    @property
    def beside_the_program(self) -> int:
        """What a device holds that is no argument of the compiled micro-batch."""
        emitting = bytes_per_device(self.adapter, self.mesh) - self._whole_bytes
        return emitting + self.fixed["optimizer"] + self.fixed["runtime"]

    def estimate(self, rows: int, length: int, remat: bool, attention: str = "portable") -> dict[str, int]:
        """Bytes by purpose in training, for `rows` rows on each device."""
        saved = self._saved_by_a_layer(length, attention)
        in_mlp, in_mixer = self._used_by_a_layer(length, attention)
        # The backward pass has let go of the MLP's activations by the time that it reaches attention.
        working = max(in_mlp, in_mixer - self._saved_by_the_mlp)
        loss = self._used_by_the_loss(with_gradient=True)
        if remat:
            inputs = self.arch.depth + 2 * backend.current().cpu_workarounds  # `rematerialised` copies two.
            token = inputs * self._activation * self.arch.width + max(saved + working, loss)
        else:
            token = self.arch.depth * saved + max(working, loss)
        return self.fixed | {"activations": int(rows * length * token)}

    def forward(self, rows: int, length: int) -> int:
        """The bytes of the activations in scoring."""
        token = max(*self._used_by_a_layer(length, "portable"), self._used_by_the_loss(with_gradient=False))
        return int(rows * length * token)

    # From here on, in bytes for each token.

    def _saved_by_a_layer(self, length: int, attention: str) -> float:
        arch, operand, activation = self.arch, self._operand, self._activation
        queries, keys, footprint = arch.heads * arch.head_size, arch.kv_heads * arch.head_size, arch.footprint
        by_head: float = operand * (queries + 2 * keys) + activation * (queries + footprint.attention)
        if attention == "portable" and stores_weights(length):
            seen = [(band.stop - band.start, band.keys) for band in bands(length, length, self.is_text)]
            by_head += operand * arch.heads * sum(count * keys_seen for count, keys_seen in seen) / length
            # Each band but the last has its own copy of the keys and values that it sees.
            by_head += operand * 2 * keys * sum(keys_seen for _, keys_seen in seen[:-1]) / length
        by_head += footprint.recurrent_share * (activation * footprint.recurrent - by_head)
        mixer = by_head / self.mesh.shape["tensor"]
        return activation * footprint.residual + mixer + self._saved_by_the_mlp + self._saved_for_training

    @property
    def _saved_by_the_mlp(self) -> float:
        return self._activation * self.arch.footprint.mlp / self.mesh.shape["tensor"]

    @functools.cached_property
    def _saved_for_training(self) -> float:
        """The inputs of a layer's trained products, and the outputs that only a gain's gradient reads."""
        arch, total = self.arch, 0.0
        for path, kernel in self.emitted.items():
            if isinstance(kernel, LowRankKernel):
                total += self._operand * sum(kernel.a.shape)
                if kernel.gain is not None and path.split("/")[-2] not in arch.footprint.kept_outputs:
                    total += self._activation * kernel.gain.size
        trains_kernels = any(path.startswith("layers_") for path in self.adapter.get("weights", {}))
        return total / arch.depth + trains_kernels * self._operand * (2 * arch.width + arch.mlp_width)

    def _used_by_a_layer(self, length: int, attention: str) -> tuple[float, float]:
        """While its MLP runs, and while its attention or its recurrence does."""
        arch, tensor = self.arch, self.mesh.shape["tensor"]
        always = 8 * arch.width
        if attention == "portable":
            block = max(band.block * band.keys for band in bands(length, length, self.is_text)) / length
            mixer = arch.heads * (8 * block + 16 * arch.head_size)
        else:  # A fused kernel holds no scores, but its mask is dense.
            always, mixer = always + 3 * length, 0
        recurrence = arch.footprint.recurrent_working * min(arch.footprint.recurrent_span / length, 1)
        return always + 3 * self._activation * arch.mlp_width / tensor, always + max(mixer, recurrence) / tensor

    def _used_by_the_loss(self, with_gradient: bool) -> float:
        if not isinstance(self.arch, LlamaArchitecture):
            return 0
        logits = (4 + self._operand * with_gradient) * chunk_size(self.arch.vocabulary)
        return logits + (2 * self._activation + 12 * with_gradient) * self.arch.width

    @property
    def _operand(self) -> int:
        return jnp.dtype(self.dtype).itemsize

    @property
    def _activation(self) -> int:
        return backend.activation_type(self.dtype).itemsize

    @property
    def _whole_bytes(self) -> int:
        return bytes_per_device(self.adapter.get("weights", {}), self.mesh)
