"""Images as rows: batches for training, and log-probabilities for scoring."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from tqdm import tqdm

from doran_jax.data.images.loader import ImageLoader
from doran_jax.data.order import Batch
from doran_jax.mesh import ROW_AXES, axis_size
from doran_jax.models.vit import ViT
from doran_jax.ops import backend
from doran_jax.tasks.resumable import UNSAVED, Resumable
from doran_jax.tasks.scoring import score_batches
from doran_jax.tasks.training_data import MicroRows, RowShape, TrainingData, is_local
from doran_jax.trees import Tree, split_rows

BATCHES_SAVED_AT_ONCE = 64


class ImageRows(NamedTuple):
    """Pixels travel as bytes, a quarter of their size, with the `scale` and `shift` that normalise them."""

    pixels: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    """Zero in the rows that fill a short batch."""

    @classmethod
    def of(cls, loader: ImageLoader, positions: np.ndarray, seed: Sequence[int] | None = None) -> "ImageRows":
        """A position of -1 gives a blank row."""
        settings, used = loader.preprocessing, positions >= 0
        per_channel = (np.array([[settings.rescale] * 3, np.negative(settings.mean)]) / settings.std).astype(np.float32)
        scale, shift = np.tile(per_channel[:, None, None, None], (1, len(positions), 1, 1, 1))
        pixels = np.zeros((len(positions), settings.size, settings.size, 3), np.uint8)
        if used.any():
            pixels[used] = loader.pixels(positions[used], seed)
        return cls(pixels, scale, shift, loader.labels[positions], used.astype(np.float32))


def _padded(positions: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(positions, (0, -len(positions) % multiple), constant_values=-1)


def class_log_probs(model: ViT, params: Tree, rows: ImageRows) -> Float[Array, "rows classes"]:
    return jax.nn.log_softmax(model.apply({"params": params}, rows.pixels * rows.scale + rows.shift))  # type: ignore[arg-type]


def score(model: ViT, params: Tree, loader: ImageLoader, tokens: int, resumable: Resumable = UNSAVED) -> np.ndarray:
    """`[images, classes]` log-probabilities."""
    shards = axis_size(*ROW_AXES)
    at_once = shards * min(max(backend.current().scoring_tokens // tokens, 1), -(-len(loader) // shards))

    def score_images(positions: np.ndarray) -> np.ndarray:
        batches = (ImageRows.of(loader, part) for part in split_rows(_padded(positions, at_once), at_once))
        return np.concatenate(list(score_batches(class_log_probs, model, params, batches)))[: len(positions)]

    chunks = tqdm(
        split_rows(np.arange(len(loader)), at_once * BATCHES_SAVED_AT_ONCE), "Scoring", leave=False, disable=None
    )
    return np.concatenate([resumable.once([loader.fingerprint, c], functools.partial(score_images, c)) for c in chunks])


class ImageBatches(TrainingData):
    def __init__(self, loader: ImageLoader, tokens: int, seed: int | None) -> None:
        """Without a seed, images are not augmented."""
        self.loader, self.tokens, self.seed = loader, tokens, seed

    def __len__(self) -> int:
        return len(self.loader)

    def fingerprint(self) -> str:
        return self.loader.fingerprint

    def row_counts(self, batches: Sequence[np.ndarray]) -> dict[int, list[int]]:
        return {self.tokens: [len(batch) for batch in batches]}

    def batch(self, indices: np.ndarray, step: int, shapes: Sequence[RowShape], local_shards: np.ndarray) -> Batch:
        (shape,) = shapes
        positions = _padded(indices, shape.multiple)
        positions[~is_local(len(positions), shape, local_shards)] = -1
        rows = ImageRows.of(self.loader, positions, None if self.seed is None else (self.seed % 2**32, step))
        return Batch([MicroRows(part, 0) for part in split_rows(rows, shape.rows)], {"examples": len(indices)})

    def blank_rows(self, shape: RowShape) -> ImageRows:
        return ImageRows.of(self.loader, np.full(shape.rows, -1))

    def first_example(self) -> str:
        return f"{self.loader.name(0)} ⟦{self.loader.images.labels[self.loader.chosen[0]]}⟧"

    def preview(self, batches: Sequence[np.ndarray], shapes: Sequence[RowShape]) -> dict[str, Any]:
        counts = np.bincount(self.loader.labels, minlength=len(self.loader.images.classes))
        return {"examples": len(self), "classes": len(counts), "smallest_class": int(counts.min())}
