"""A task's data and loss in the form that `fit` takes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from doran_jax.adapters import transform
from doran_jax.config import Config
from doran_jax.data.order import Batch, batch_indices, steps_per_epoch
from doran_jax.mesh import ROW_AXES
from doran_jax.runs.layout import Layout
from doran_jax.tasks.task import MicroRows, RowShape, Task, TrainingData, TrainingLoss
from doran_jax.training import cluster
from doran_jax.training.microbatch import MicroBatch, peak_bytes, require_fit
from doran_jax.training.step import trace_micro_step
from doran_jax.trees import Tree, by_path


def total_steps(task: Task, data: TrainingData) -> int:
    config = task.config
    epochs = (config.epochs or 1) / config.data.fraction
    return config.steps or math.ceil(round(epochs * steps_per_epoch(len(data), config.batch_size), 6))


def row_shapes(micros: Sequence[MicroBatch]) -> list[RowShape]:
    return [RowShape(micro.length, micro.total_rows, micro.row_multiple) for micro in micros]


def traced_micro_step(layout: Layout, micro: MicroBatch, rows: Tree) -> jax.stages.Traced:
    """The gradient of one micro-batch like `rows`, from shapes alone."""
    task, by_row = layout.task, jax.NamedSharding(layout.devices, jax.P(ROW_AXES))
    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_row), rows)
    emitting, whole = transform.split_whole(layout.state.adapter)
    emitted = jax.eval_shape(
        functools.partial(transform.emit, config=task.config.adapter), by_path(layout.base), emitting
    )
    everywhere = jax.NamedSharding(layout.devices, jax.P())
    changes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), emitted)
    loss = TrainingLoss(task.loss, (task.model(micro.remat),))
    with jax.set_mesh(layout.devices):
        return trace_micro_step(loss, layout.placed(layout.base), changes | layout.placed(whole), MicroRows(rows, 0))


@dataclasses.dataclass(frozen=True)
class Batching:
    layout: Layout
    data: TrainingData
    micros: list[MicroBatch]
    """One for each class of row lengths, shortest first."""

    @classmethod
    def choose(cls, layout: Layout, data: TrainingData, stored: dict[str, Any] | None) -> "Batching":
        """Dropout's masks follow the micro-batches, so a run keeps its own unless its devices or overrides changed."""
        micros = [layout.micro_batch(part) for part in data.length_classes()]
        if stored and Config.from_dict(stored["config"]).compute == layout.task.config.compute:
            earlier = [MicroBatch(**m) for m in [stored["micro_batch"], *stored.get("longer_micro_batches", [])]]
            if earlier[0].shards == micros[0].shards and all(
                peak_bytes(m, layout.memory) <= layout.capacity for m in earlier
            ):
                micros = earlier
        micros = [MicroBatch(**fields) for fields in cluster.from_leader(list(map(dataclasses.asdict, micros)))]
        with cluster.together():
            for micro in micros:
                require_fit(micro, layout.memory, layout.capacity)
        return cls(layout, data, micros)

    @property
    def record(self) -> dict[str, Any]:
        first, *longer = map(dataclasses.asdict, self.micros)
        return {"micro_batch": first, "longer_micro_batches": longer}

    @property
    def loss(self) -> TrainingLoss:
        task = self.layout.task
        return TrainingLoss(task.loss, tuple(task.model(micro.remat) for micro in self.micros))

    def __call__(self, step: int) -> Batch:
        config, shapes = self.layout.task.config, row_shapes(self.micros)
        if step == 1:  # It ends on a whole micro-batch, so that the first loss waits for one compilation, not two.
            shapes = [shape._replace(multiple=shape.rows) for shape in shapes]
        indices = batch_indices(len(self.data), config.batch_size, config.seed, step)
        return self.data.batch(indices, step, shapes, self._local_shards)

    @property
    def _local_shards(self) -> np.ndarray:
        hosts = np.vectorize(lambda device: device.process_index)(self.layout.devices.devices)
        return (hosts == jax.process_index()).any(-1).reshape(-1)
