"""What a `--data.train` or `--data.eval` value means for images."""

from types import ModuleType

from doran_jax.data.images import folders
from doran_jax.data.images.image_set import ImageSet

TFDS_PREFIXES = ("tfds:", "vtab:", "fgvc:")


def open_images(source: str, split: str) -> ImageSet:
    """A source that has no splits of its own is read whole."""
    return _reader(source).open_split(source, split)


def has_test_split(source: str) -> bool:
    return _reader(source).has_test_split(source)


def validation_splits(source: str) -> tuple[str, str] | None:
    """What to train on and validate on while tuning, if the source has a split for that beside its test split."""
    return _reader(source).validation_splits(source)


def _reader(source: str) -> ModuleType:
    if not source.startswith(TFDS_PREFIXES):
        return folders
    from doran_jax.data.images import tfds  # Slow to import.

    return tfds
