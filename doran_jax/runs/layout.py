"""How a task's trees and batches lie on the devices, decided before anything is allocated."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from doran_jax.adapters import transform
from doran_jax.adapters.masking import count_trainable
from doran_jax.data.order import batch_indices
from doran_jax.ops.capacity import Hardware
from doran_jax.tasks.task import Task
from doran_jax.tasks.training_data import TrainingData
from doran_jax.training import microbatch, sharding
from doran_jax.training.memory import MemoryModel
from doran_jax.trees import Tree, by_path, count_bytes

SAMPLED_EXAMPLES = 512
FULL_TRAINING_BYTES = 20
"""For a weight that is trained whole: itself, two moments, its gradient and their sum, in float32."""


class Layout:
    def __init__(self, task: Task, hardware: Hardware | None = None) -> None:
        """For the devices present, or for other `hardware`, whose back-end record must then be in use."""
        config = task.config
        self.task = task
        self.hardware = hardware or Hardware.present(config.compute)
        self.capacity = self.hardware.capacity
        self.base = task.pretrained.shapes(config.dtype)
        trained = FULL_TRAINING_BYTES if config.adapter.method == "full" else 0
        share = (
            count_bytes(self.base) + trained * sum(leaf.size for leaf in by_path(self.base).values())
        ) / self.capacity
        arch = task.pretrained.arch
        self.mesh = sharding.choose_mesh(config.mesh, self.hardware.devices, arch, share, self.hardware.linked)

    @functools.cached_property
    def devices(self) -> jax.sharding.Mesh:
        return sharding.on_devices(self.mesh)

    @functools.cached_property
    def adapter(self) -> Tree:
        """Its shapes."""
        return jax.eval_shape(self._new_adapter, self.base)

    @functools.cached_property
    def emitted(self) -> dict[str, Any]:
        """The shapes of what the adapter computes in each step, by path."""
        emit = functools.partial(transform.emit, config=self.task.config.adapter)
        return jax.eval_shape(emit, by_path(self.base), transform.split_whole(self.adapter)[0])

    @functools.cached_property
    def memory(self) -> MemoryModel:
        arch, dtype = self.task.pretrained.arch, self.task.config.dtype
        return MemoryModel(arch, dtype, self.mesh, self.base, self.adapter, self.emitted)

    @functools.cached_property
    def parameter_counts(self) -> dict[str, int]:
        sizes = {path: leaf.size for path, leaf in by_path(self.base).items()}
        replaced = sum(sizes.get(path, 0) for path in self.adapter.get("weights", {}))
        base, trainable = sum(sizes.values()), count_trainable(self.adapter)
        return {"base": base, "trainable": trainable, "all": base + trainable - replaced}

    def placed(self, shapes: Tree) -> Tree:
        """Shapes with their shardings, as a checkpoint is restored into."""
        layouts = sharding.shardings(shapes, self.devices)
        return jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, layouts)

    def replicated(self, shapes: Tree) -> Tree:
        everywhere = jax.NamedSharding(self.devices, jax.P())
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), shapes)

    def load_base(self) -> Tree:
        return self.task.pretrained.load(self.task.config.dtype, lambda path: sharding.sharding_of(path, self.devices))

    def initial_adapter(self, base: Tree) -> Tree:
        # Not jitted as a whole: each kind of kernel then compiles once, and only one is in flight.
        return self.place(self._new_adapter(base))

    def place(self, tree: Tree) -> Tree:
        return jax.device_put(tree, sharding.shardings(tree, self.devices))

    def sample_batches(self, data: TrainingData) -> Sequence[np.ndarray]:
        """The same for every seed, and never an epoch's short last one, so that similar runs share a compiled step."""
        size = self.task.config.examples_per_step
        steps = range(1, min(max(SAMPLED_EXAMPLES // size, 2), 16) + 1)
        batches = [batch_indices(len(data), size, 0, step) for step in steps]
        return [batch for batch in batches if len(batch) == len(batches[0])]

    def row_counts(self, data: TrainingData | None) -> dict[int, list[int]]:
        """Without data, for a batch of the longest rows allowed."""
        if data is None:
            return {self.task.row_length: [self.task.config.examples_per_step]}
        return data.row_counts(self.sample_batches(data))

    def micro_batch(self, data: TrainingData | None, budget: float | None = None) -> microbatch.MicroBatch:
        """The fastest whose estimate is within `budget`, by default most of a device's memory."""
        budget = self.hardware.backend.planned_share * self.capacity if budget is None else budget
        return microbatch.choose(self.row_counts(data), self.memory, budget, self.task.config.compute)

    def _new_adapter(self, base: Tree) -> Tree:
        config = self.task.config
        return transform.init(jax.random.key(config.seed), base, config.adapter, self.task.new_weights())


class KeptBase:
    """Keeps one base model on the devices between runs."""

    def __init__(self) -> None:
        self.loaded: dict[tuple[Any, ...], Tree] = {}

    def load(self, layout: Layout) -> Tree:
        key = layout.task.pretrained.source, layout.task.config.dtype, layout.task.config.quantize, layout.mesh
        if key not in self.loaded:
            self.loaded.clear()
            self.loaded[key] = layout.load_base()
        return self.loaded[key]
