"""What a `--data.train` or `--data.eval` value means for images."""

from pathlib import Path
from types import ModuleType

from doran_jax.config import DataConfig
from doran_jax.data import splits
from doran_jax.data.hub_datasets import HUB_PREFIX
from doran_jax.data.images import folders, hub
from doran_jax.data.images.image_set import ImageSet

TFDS_PREFIXES = ("tfds:", "vtab:", "fgvc:")


def open_images(source: str, role: str, config: DataConfig | None = None) -> ImageSet:
    """A source that has no splits of its own is read whole."""
    return _reader(source).open_split(source, role, config or DataConfig())


def split_names(source: str) -> list[str]:
    return _reader(source).split_names(source)


def has_test_split(source: str) -> bool:
    return splits.find_split("test", split_names(source)) is not None


def _reader(source: str) -> ModuleType:
    if source.startswith(TFDS_PREFIXES):
        from doran_jax.data.images import tfds  # Slow to import.

        return tfds
    path = Path(source)
    files = [path, *path.glob("*.parquet"), *path.glob("*/*.parquet")]
    has_parquet = any(file.suffix == ".parquet" and file.stem != "metadata" for file in files)
    return hub if source.startswith(HUB_PREFIX) or has_parquet else folders
