"""Image classification."""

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
from doran_jax.data import subsets
from doran_jax.data.images.folders import image_files
from doran_jax.data.images.image_set import ImageSet
from doran_jax.data.images.loader import ImageLoader
from doran_jax.data.images.pixels import Preprocessing
from doran_jax.data.images.sources import has_test_split, open_images, validation_splits
from doran_jax.data.order import sample
from doran_jax.errors import require
from doran_jax.files import write_json
from doran_jax.hub.pretrained import Pretrained
from doran_jax.hub.source import Source
from doran_jax.models.vit import resize_positions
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
        return {"head/kernel": jnp.zeros((self.pretrained.arch.width, classes)), "head/bias": jnp.zeros(classes)}

    def check_training_source(self) -> None:
        classes = len(set(self._training_images.labels))
        require(classes > 1, f"{self.config.data.train} has one class; a classifier needs two.")

    def training_data(self) -> ImageBatches:
        self.check_training_source()
        images, data = self._training_images, self.config.data
        sets_aside = data.validate and not self._validation_splits
        chosen = subsets.training_part(images.labels, sets_aside, data.fraction, self.config.seed)
        loader = self._loader(images, np.flatnonzero(chosen).tolist(), cache=not self.preprocessing.crop)
        return ImageBatches(loader, self.row_length, self.config.seed)

    def held_out_data(self) -> ImageLoader | None:
        chosen = None
        if self._validation_splits:
            images = open_images(str(self.config.data.train), self._validation_splits[1])
        elif self.config.data.validate:
            images = self._training_images
            chosen = np.flatnonzero(subsets.validation_part(images.labels))
            require(chosen.size, f"{self.config.data.train} has too few images to set a tenth aside.")
        elif source := self.held_out_source:
            images = open_images(source, "test")
        else:
            return None
        chosen = np.arange(len(images.names)) if chosen is None else chosen
        limited = chosen[sample(len(chosen), self.config.eval.limit, self.config.seed)]
        return self._loader(images, limited.tolist(), cache=True)

    def validation_sample(self, held_out: ImageLoader | None, size: int) -> ImageLoader | None:
        data = self.config.data
        splits = validation_splits(str(data.train)) if data.eval and not data.validate else None
        if splits and splits[0] == "train":  # VTAB's val200 is a part of its training images.
            images = open_images(str(data.train), splits[1])
            return self._loader(images, sample(len(images.names), size, seed=0), cache=True)
        if held_out is None:
            return None
        return self._loader(held_out.images, [held_out.chosen[i] for i in sample(len(held_out), size, seed=0)], True)

    def validation_losses(self, params: Tree, sample: ImageLoader) -> dict[str, float]:
        log_probs = score(self.model(), params, sample, self.row_length)
        loss = -float(log_probs[np.arange(len(sample)), sample.labels].mean())
        return {"eval_loss": loss, "eval_accuracy": float((log_probs.argmax(1) == sample.labels).mean())}

    def row_digests(self, held_out: ImageLoader) -> list[str]:
        return [hashlib.sha256(held_out.images.read(index)).hexdigest()[:12] for index in held_out.chosen]

    @staticmethod
    def loss(model: Any, params: Tree, rows: ImageRows) -> Array:
        log_probs = jnp.take_along_axis(class_log_probs(model, params, rows), rows.labels[:, None], axis=1)
        return -(log_probs[:, 0] * rows.weights).sum()

    def evaluate(self, params: Tree, held_out: ImageLoader, resumable: Resumable) -> Evaluation:
        names, truth = self.metadata["labels"], held_out.labels
        log_probs = score(self.model(), params, held_out, self.row_length, resumable)
        confusion = np.zeros((len(names), len(names)), int)
        np.add.at(confusion, (truth, log_probs.argmax(1)), 1)
        by_class = {
            name: row[id] / row.sum() for id, (name, row) in enumerate(zip(names, confusion, strict=True)) if row.any()
        }
        results = {
            "loss": -float(log_probs[np.arange(len(truth)), truth].mean()),
            "accuracy": confusion.trace() / len(truth),
            "examples": len(truth),
            "majority": confusion.sum(1).max() / len(truth),
            "accuracy_per_class": by_class,
            "labels": names,
            "confusion_matrix": confusion.tolist(),
        }
        predictions = [
            made | {"answer": names[id], "correct": made["prediction"] == names[id]}
            for made, id in zip(self._predictions(held_out, log_probs), truth, strict=True)
        ]
        weakest = ", ".join(f"{name} {by_class[name]:.2f}" for name in sorted(by_class, key=by_class.__getitem__)[:3])
        summary = (
            f"Held-out loss {results['loss']:.4f} on {len(truth)} images. Accuracy {results['accuracy']:.4f} "
            f"(majority class {results['majority']:.4f}). Weakest classes: {weakest}."
        )
        return Evaluation(results, predictions, summary)

    def predict(self, params: Tree, paths: Sequence[str]) -> list[dict[str, Any]]:
        labels = self.metadata["labels"]
        images = ImageSet.of_files(((file, labels[0]) for path in paths for file in image_files(Path(path))), labels)
        loader = self._loader(images, range(len(images.names)), cache=True)
        return self._predictions(loader, score(self.model(), params, loader, self.row_length))

    def export_extras(self, folder: Path) -> dict[str, Any]:
        write_json(folder / PROCESSOR_FILE, self.preprocessing.for_transformers())
        labels = self.metadata["labels"]
        return {
            "architectures": ["ViTForImageClassification"],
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
        return open_images(str(self.config.data.train), (self._validation_splits or ["train"])[0])

    @functools.cached_property
    def _validation_splits(self) -> tuple[str, str] | None:
        return validation_splits(str(self.config.data.train)) if self.config.data.validate else None

    def _loader(self, images: ImageSet, chosen: Sequence[int], cache: bool) -> ImageLoader:
        return ImageLoader(images, chosen, self.metadata["labels"], self.preprocessing, cache)

    def _predictions(self, loader: ImageLoader, log_probs: np.ndarray) -> list[dict[str, Any]]:
        labels = self.metadata["labels"]
        return [
            {
                "image": loader.name(position),
                "prediction": labels[row.argmax()],
                "probability": float(np.exp(row.max())),
            }
            for position, row in enumerate(log_probs)
        ]
