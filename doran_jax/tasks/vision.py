"""Image classification."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from doran_jax.config import Config
from doran_jax.data import splits, subsets
from doran_jax.data.images.folders import image_files
from doran_jax.data.images.image_set import ImageSet
from doran_jax.data.images.loader import ImageLoader
from doran_jax.data.images.pixels import Preprocessing
from doran_jax.data.images.sources import has_test_split, open_images, split_names
from doran_jax.data.order import sample
from doran_jax.data.row_notes import RowNotes
from doran_jax.errors import UserError, require
from doran_jax.files import write_json
from doran_jax.hub.pretrained import Pretrained
from doran_jax.hub.source import Source
from doran_jax.models.vit import resize_positions
from doran_jax.tasks import class_scores
from doran_jax.tasks.image_batches import ImageBatches, ImageRows, class_log_probs, score
from doran_jax.tasks.resumable import Resumable
from doran_jax.tasks.task import Evaluation, Task
from doran_jax.trees import Tree

PROCESSOR_FILE = "preprocessor_config.json"


class VisionTask(Task):
    has_test_split = staticmethod(has_test_split)

    def __init__(self, pretrained: Pretrained, config: Config, metadata: dict[str, Any] | None) -> None:
        arch = pretrained.arch
        self.size = config.data.image_size or 0
        require(self.size % arch.patch_size == 0, f"--data.image-size must be a multiple of {arch.patch_size}.")
        super().__init__(pretrained, config, metadata)
        self._notes = RowNotes(config.data.skip_bad_rows)
        self._trained_digests: set[bytes] | None = None
        self._overlap_lines: list[str] = []

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        if self.stored_metadata:
            return self.stored_metadata
        labels = self._training_images.classes if self.config.data.train else []
        return self._metadata(labels, self.pretrained.source.json(PROCESSOR_FILE), self.size, self.config.data.augment)

    def adopt_metadata(self, source: Source, head: dict[str, Any]) -> None:
        require(head, f"{source.name} has no classifier. Train one with `doran train`.")
        names = source.json("config.json").get("id2label", {})
        labels = [names.get(str(id), f"LABEL_{id}") for id in range(len(head["head/bias"]))]
        processor = source.json(PROCESSOR_FILE) or self.pretrained.source.json(PROCESSOR_FILE)
        crop = processor.get("do_center_crop", False)
        size = processor.get("crop_size" if crop else "size", self.size)
        self.stored_metadata = self._metadata(
            labels, processor, size["height"] if isinstance(size, dict) else size, crop
        )

    @staticmethod
    def _metadata(labels: list[str], processor: dict[str, Any], size: int, crop: bool) -> dict[str, Any]:
        preprocessing = Preprocessing.of_checkpoint(processor, size, crop)
        return {"labels": labels, "preprocessing": dataclasses.asdict(preprocessing)}

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.metadata["preprocessing"])

    @property
    def row_length(self) -> int:
        return 1 + self._grid**2

    def new_weights(self) -> dict[str, Array]:
        classes = len(self.metadata["labels"])
        return {"head/kernel": jnp.zeros((self.pretrained.arch.features, classes)), "head/bias": jnp.zeros(classes)}

    def check_training_source(self) -> None:
        classes = len(set(self._training_images.labels))
        require(classes > 1, f"{self.config.data.train} has one class; a classifier needs two.")

    def _read_training_data(self) -> ImageBatches:
        self.check_training_source()
        loader = self._loader(self._training_images, self._training_part, cache=not self.config.data.augment)
        self._trained_digests = set(loader.pixel_digests)
        return ImageBatches(loader, self.row_length, self.config.seed if self.config.data.augment else None)

    def held_out_data(self) -> ImageLoader | None:
        chosen = None
        if self._tuning_roles:
            images = self._open(str(self.config.data.train), self._tuning_roles[1])
        elif self.config.data.validate:
            images, chosen = self._training_images, np.flatnonzero(self._set_aside)
            require(chosen.size, f"{self.config.data.train} has too few images to set a tenth aside.")
        elif source := self.held_out_source:
            images = self._open(source, "test")
        else:
            return None
        chosen = np.arange(len(images.names)) if chosen is None else chosen
        limited = chosen[sample(len(chosen), self.config.eval.limit, self.config.seed)]
        held_out = self._loader(images, limited.tolist(), cache=True)
        self._overlap_lines = subsets.overlap_note(self._overlap(held_out), len(held_out), "images")
        return held_out

    def data_notes(self) -> list[str]:
        return [*self._notes.lines(), *self._overlap_lines]

    def validation_sample(self, held_out: ImageLoader | None, size: int) -> ImageLoader | None:
        data = self.config.data
        roles = splits.tuning_roles(split_names(str(data.train)), False) if data.eval and not data.validate else None
        if roles and roles[0] == "train":  # VTAB's val200 is a part of its training images.
            images = self._open(str(data.train), roles[1])
            return self._loader(images, sample(len(images.names), size, seed=0), cache=True)
        if held_out is None:
            return None
        return self._loader(held_out.images, [held_out.chosen[i] for i in sample(len(held_out), size, seed=0)], True)

    def validation_losses(self, params: Tree, sample: ImageLoader) -> dict[str, float]:
        log_probs = score(self.model(), params, sample, self.row_length)
        accuracy = float((log_probs.argmax(1) == sample.labels).mean())
        return {"eval_loss": _cross_entropy(log_probs, sample.labels), "eval_accuracy": accuracy}

    def row_digests(self, held_out: ImageLoader) -> list[str]:
        return [hashlib.sha256(held_out.images.read(index)).hexdigest()[:12] for index in held_out.chosen]

    @staticmethod
    def loss(model: Any, params: Tree, rows: ImageRows) -> tuple[Array, dict[str, Array]]:
        log_probs = jnp.take_along_axis(class_log_probs(model, params, rows), rows.labels[:, None], axis=1)
        return -(log_probs[:, 0] * rows.weights).sum(), {}

    def evaluate(self, params: Tree, held_out: ImageLoader, resumable: Resumable) -> Evaluation:
        labels, truth = self.metadata["labels"], held_out.labels
        log_probs = score(self.model(), params, held_out, self.row_length, resumable)
        predictions = [
            line | {"answer": labels[id], "correct": line["prediction"] == labels[id]}
            for line, id in zip(self._predictions(held_out, log_probs, top=1), truth, strict=True)
        ]
        loss = _cross_entropy(log_probs, truth)
        overlap = self._overlap(held_out)
        scores = class_scores.class_scores(labels, predictions)
        heading = f"Held-out loss {loss:.4f} on {len(truth)} images" + f", {overlap} of them trained on" * bool(overlap)
        results = {"loss": loss, "examples": len(truth), "overlap": overlap} | scores
        return Evaluation(results, predictions, f"{heading}. {class_scores.summary(scores)}")

    def predict(self, params: Tree, paths: Sequence[str], top: int = 1) -> list[dict[str, Any]]:
        """A file that cannot be read gets an `error` in place of a prediction."""
        labels, notes = self.metadata["labels"], RowNotes(skip_bad_rows=True)
        images = ImageSet.of_files(((file, labels[0]) for path in paths for file in image_files(Path(path))), labels)
        loader = ImageLoader(images, range(len(images.names)), labels, self.preprocessing, True, notes)
        lines = {name: {"image": name, "error": error} for name, error in notes.errors().items()}
        if len(loader):
            log_probs = score(self.model(), params, loader, self.row_length)
            lines |= {line["image"]: line for line in self._predictions(loader, log_probs, top)}
        return [lines[name] for name in images.names]

    def export_extras(self, folder: Path) -> dict[str, Any]:
        write_json(folder / PROCESSOR_FILE, self.preprocessing.for_transformers())
        labels = self.metadata["labels"]
        return {
            "id2label": dict(enumerate(labels)),
            "label2id": {name: id for id, name in enumerate(labels)},
        }

    def merged_weight(self, path: str, weight: Array) -> Array:
        return resize_positions(jnp.asarray(weight, jnp.float32), self._grid) if path == "positions" else weight

    def merged_settings(self) -> dict[str, Any]:
        return {"image_size": self.preprocessing.size}

    @property
    def _grid(self) -> int:
        return self.preprocessing.size // self.pretrained.arch.patch_size

    @functools.cached_property
    def _training_images(self) -> ImageSet:
        return self._open(str(self.config.data.train), (self._tuning_roles or ["train"])[0])

    @functools.cached_property
    def _tuning_roles(self) -> tuple[str, str] | None:
        data = self.config.data
        return splits.tuning_roles(split_names(str(data.train)), data.spares_test) if data.validate else None

    @functools.cached_property
    def _set_aside(self) -> np.ndarray:
        """A mask of the training images that validate."""
        images = self._training_images
        loader = self._loader(images, range(len(images.names)), cache=False)
        aside = np.zeros(len(images.names), bool)
        aside[loader.chosen] = subsets.validation_part([images.labels[i] for i in loader.chosen], loader.pixel_digests)
        return aside

    @property
    def _training_part(self) -> list[int]:
        data = self.config.data
        available = ~self._set_aside if data.validate and not self._tuning_roles else None
        chosen = subsets.training_part(self._training_images.labels, available, data.fraction, self.config.seed)
        return np.flatnonzero(chosen).tolist()

    def _overlap(self, held_out: ImageLoader) -> int | None:
        """None if the training images are not at hand."""
        if self._trained_digests is None and self.config.data.train:
            with contextlib.suppress(UserError):  # A run is often evaluated away from its training data.
                images, part = self._training_images, self._training_part
                loader = ImageLoader(images, part, images.classes, self.preprocessing, False, RowNotes(True))
                self._trained_digests = set(loader.pixel_digests)
        trained = self._trained_digests
        return None if trained is None else sum(digest in trained for digest in held_out.pixel_digests)

    def _open(self, source: str, role: str) -> ImageSet:
        images = open_images(source, role, self.config.data)
        self._notes.unused_columns |= dict.fromkeys(images.unused_columns)
        for path in images.unlabelled:
            self._notes.add(str(path), "the image has no label, and is left out")
        return images

    def _loader(self, images: ImageSet, chosen: Sequence[int], cache: bool) -> ImageLoader:
        loader = ImageLoader(images, chosen, self.metadata["labels"], self.preprocessing, cache, self._notes)
        require(len(loader), "\n".join(["There is no image that can be used.", *self._notes.lines()]))
        return loader

    def _predictions(self, loader: ImageLoader, log_probs: np.ndarray, top: int) -> list[dict[str, Any]]:
        labels = self.metadata["labels"]
        return [{"image": loader.name(i)} | class_scores.ranked(labels, row, top) for i, row in enumerate(log_probs)]


def _cross_entropy(log_probs: np.ndarray, labels: np.ndarray) -> float:
    return -float(log_probs[np.arange(len(labels)), labels].mean())
