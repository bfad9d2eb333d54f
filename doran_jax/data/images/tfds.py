"""Images from TensorFlow Datasets: `tfds:NAME`, `vtab:TASK` and `fgvc:SET`, each with an optional `:SPLIT`.

Prepared ArrayRecord files are read without TensorFlow. They live in `$TFDS_DATA_DIR`, or `~/tensorflow_datasets`.
"""

import io
import threading
from typing import Any

import tensorflow_datasets as tfds
from PIL import Image

from doran_jax.config import DataConfig
from doran_jax.data import splits
from doran_jax.data.images.benchmarks import BENCHMARKS, Dataset
from doran_jax.data.images.image_set import ImageSet
from doran_jax.data.images.pixels import decode
from doran_jax.errors import UserError, require


def prepare(source: str) -> None:
    """Downloads and converts a dataset, then checks its splits' sizes."""
    dataset, _ = _parse(source)
    try:
        builder = _builder(dataset, file_format="array_record")
        builder.download_and_prepare()
    except ImportError as error:
        raise UserError(f"Preparing {source} needs more packages: pip install '.[prepare]'. {error}") from None
    except (AssertionError, tfds.download.DownloadError) as error:  # TFDS asserts when a download is manual.
        raise UserError(f"Could not prepare {source}: {error}") from None
    for split in dataset.splits if dataset.classes else ():
        _records(builder, source, split)


def split_names(source: str) -> list[str]:
    dataset, chosen = _parse(source)
    return [] if chosen else list(dataset.splits if dataset.classes else _builder(dataset).info.splits)


def open_split(source: str, split: str, config: DataConfig) -> ImageSet:
    require(not config.columns, f"{source} has fixed columns, so --data.columns does not apply.")
    dataset, chosen = _parse(source)
    builder = _builder(dataset)
    require(builder.is_prepared(), f"{source} is not in {builder.data_dir}. Run `doran prepare {source}` first.")
    features = builder.info.features
    require("image" in features and (dataset.label or "label" in features), f"{source} needs an image and a label.")
    classes = list(map(str, range(dataset.classes or 0))) if dataset.label else _class_names(features["label"])
    require(dataset.classes in (None, len(classes)), f"{source} has {len(classes)} classes, not {dataset.classes}.")
    split = chosen or (split if dataset.classes else splits.find_split(split, builder.info.splits) or split)
    records, one_reader = _records(builder, source, split), threading.Lock()
    ids = [int(dataset.label(row) if dataset.label else row["label"]) for row in records]
    require(all(0 <= id < len(classes) for id in ids), f"{source}: its {split} split has unlabelled rows.")

    def read(index: int) -> bytes:
        with one_reader:
            contents = records[index]["image"]
        return _brightened(decode(contents, source)) if dataset.binary_pixels else contents

    names = [f"{source} {split} row {index}" for index in range(len(ids))]
    return ImageSet(names, [classes[id] for id in ids], classes, read)


def _parse(source: str) -> tuple[Dataset, str]:
    kind, name, split = (*source.split(":", 2), "")[:3]
    if kind == "tfds":
        return Dataset(name), split
    require(name in BENCHMARKS.get(kind, ()), f"{source} is not tfds:NAME or one of {_known_sources()}.")
    dataset = BENCHMARKS[kind][name]
    require(dataset.tfds, f"{source} is not in TFDS. Download it, and give --data.train its folder.")
    return dataset, split


def _known_sources() -> str:
    return ", ".join(f"{kind}:{name}" for kind, table in BENCHMARKS.items() for name in table)


def _builder(dataset: Dataset, **options: Any) -> Any:
    try:
        return tfds.builder(dataset.tfds, **options)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise UserError(f"TFDS cannot open {dataset.tfds}: {str(error).splitlines()[0]}") from None


def _records(builder: Any, source: str, split: str) -> Any:
    dataset, _ = _parse(source)
    notation, expected = dataset.splits.get(split, (split, None)) if dataset.classes else (split, None)
    try:
        records = builder.as_data_source(notation, decoders={"image": tfds.decode.SkipDecoding()})
    except (ValueError, KeyError, NotImplementedError) as error:
        raise UserError(f"{source}: cannot read the split {notation} as ArrayRecord files. {error}") from None
    require(
        expected in (None, len(records)), f"{source}: {split} has {len(records)} rows; the protocol has {expected}."
    )
    return records


def _class_names(label: Any) -> list[str]:
    return label.names if len(set(label.names)) == label.num_classes else list(map(str, range(label.num_classes)))


def _brightened(image: Image.Image) -> bytes:
    """dSprites stores white as 1."""
    buffer = io.BytesIO()
    image.point(lambda value: 255 * bool(value)).save(buffer, "BMP")
    return buffer.getvalue()
