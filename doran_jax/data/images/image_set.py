"""One split of an image dataset, wherever it is stored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

VALIDATION_NAMES = ("val", "validation", "valid")
SPLIT_NAMES = {"train": ("train800val200", "train"), "val": VALIDATION_NAMES, "test": ("test", *VALIDATION_NAMES)}
"""What each split may be called, in order of preference."""


@dataclass(frozen=True)
class ImageSet:
    names: list[str]
    labels: list[str]
    classes: list[str]
    """Every label that the source knows, in order, whether or not this split has it."""
    read: Callable[[int], bytes]

    @classmethod
    def of_files(cls, labelled: Iterable[tuple[Path, str]], classes: list[str]) -> "ImageSet":
        pairs = list(labelled)
        paths, labels = [path for path, _ in pairs], [label for _, label in pairs]
        return cls(list(map(str, paths)), labels, classes, lambda index: paths[index].read_bytes())
