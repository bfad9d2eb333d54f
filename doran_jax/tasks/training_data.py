"""A task's examples as micro-batches, and its loss on one."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array

from doran_jax.data.order import Batch
from doran_jax.trees import Tree, split_rows


class RowShape(NamedTuple):
    """Of a micro-batch, over all devices."""

    length: int
    rows: int
    multiple: int
    """What a step's rows are rounded up to: `rows`, or half of that."""


@struct.dataclass
class MicroRows:
    rows: Tree
    """Arrays with rows on axis 0, among them the `weights` that the loss is a mean over."""
    shape_index: int = struct.field(pytree_node=False)


@dataclass(frozen=True)
class TrainingLoss:
    """A task's loss as `fit` takes it. Equal ones share their compiled programs."""

    summed: Callable[[Any, Tree, Tree], tuple[Array, dict[str, Array]]]
    models: tuple[Any, ...]
    """For each shape of rows, since long ones may need rematerialisation."""

    def __call__(self, params: Tree, micro: MicroRows, key: Array) -> tuple[Array, dict[str, Array]]:
        total, metrics = self.summed(self.models[micro.shape_index], params, micro.rows)
        return total, metrics | {"weight": micro.rows.weights.sum()}


def is_local(rows: int, shape: RowShape, local_shards: np.ndarray) -> np.ndarray:
    """Which of a step's rows go to this host. `local_shards` says that of each equal part of a micro-batch."""
    parts = split_rows(np.arange(rows), shape.rows)
    return np.concatenate([local_shards.repeat(len(part) // len(local_shards)) for part in parts])


class TrainingData(abc.ABC):
    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def fingerprint(self) -> str: ...

    @abc.abstractmethod
    def row_counts(self, batches: Sequence[np.ndarray]) -> dict[int, list[int]]:
        """For each row length worth considering, the rows that each of these batches would take."""

    def length_classes(self) -> Sequence["TrainingData"]:
        """Shortest first. Each counts the rows of only its own examples, and gets a micro-batch of its own shape."""
        return [self]

    @abc.abstractmethod
    def batch(self, indices: np.ndarray, step: int, shapes: Sequence[RowShape], local_shards: np.ndarray) -> Batch:
        """The examples at `indices`, as `MicroRows`. The rows of other hosts are left empty."""

    @abc.abstractmethod
    def blank_rows(self, shape: RowShape) -> Tree:
        """A micro-batch to compile for."""

    @abc.abstractmethod
    def preview(self, batches: Sequence[np.ndarray], shapes: Sequence[RowShape]) -> dict[str, Any]:
        """What `doran plan` shows."""

    @abc.abstractmethod
    def first_example(self) -> str:
        """As the model is given it, with ⟦brackets⟧ around what the loss covers."""
