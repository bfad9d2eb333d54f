"""VTAB-1K (Zhai et al., 2019) and FGVC, as tables over TensorFlow Datasets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

Features = Mapping[str, Any]


@dataclass(frozen=True)
class Dataset:
    tfds: str | None
    classes: int | None = None
    test: str = "test"
    test_rows: int | None = None
    val200: str | None = None
    label: Callable[[Features], Any] | None = None
    """By default, the feature `label`, with its names."""
    binary_pixels: bool = False

    @property
    def splits(self) -> dict[str, tuple[str, int | None]]:
        """Each split in TFDS's notation, and the rows that the protocol gives it."""
        test = {"test": (self.test, self.test_rows)}
        if self.val200 is None:
            return {"train": ("train", None)} | test
        both = (f"train[:800]+{self.val200}", 1000)
        return {
            "train800": ("train[:800]", 800),
            "val200": (self.val200, 200),
            "train800val200": both,
            "train": both,
        } | test


def bucket(value: float, thresholds: Sequence[float]) -> int:
    """The index of the last threshold strictly below `value`."""
    return int(np.searchsorted(thresholds, value, side="left")) - 1


def object_count(row: Features) -> int:
    return len(row["objects"]["size"]) - 3


def nearest_object(row: Features) -> int:
    return bucket(np.asarray(row["objects"]["pixel_coords"])[:, 2].min(), [0, 8, 8.5, 9, 9.5, 10, 100])


def nearest_vehicle(row: Features) -> int:
    depths = np.reshape(row["objects"]["location"], (-1, 3))[np.asarray(row["objects"]["type"]) < 3, 2]
    return bucket(depths.min(initial=1000), [-100, 8, 20, 999])


def _dsprites(feature: str, step: float) -> Dataset:
    return Dataset(
        "dsprites", 16, "train[663552:]", 73_728, "train[589824:590024]", lambda row: row[feature] // step, True
    )


_VALIDATION = "validation[:200]"
VTAB = {
    # Natural
    "cifar": Dataset("cifar100", 100, "test", 10_000, "train[45000:45200]"),
    "caltech101": Dataset("caltech101", 102, "test", 6_084, "train[2754:2954]"),
    "dtd": Dataset("dtd", 47, "test", 1_880, _VALIDATION),
    "oxford_flowers102": Dataset("oxford_flowers102", 102, "test", 6_149, _VALIDATION),
    "oxford_iiit_pet": Dataset("oxford_iiit_pet", 37, "test", 3_669, "train[2944:3144]"),
    "svhn": Dataset("svhn_cropped", 10, "test", 26_032, "train[65931:66131]"),
    "sun397": Dataset("sun397/tfds", 397, "test", 21_750, _VALIDATION),
    # Specialized
    "patch_camelyon": Dataset("patch_camelyon", 2, "test", 32_768, _VALIDATION),
    "eurosat": Dataset("eurosat/rgb", 10, "train[21600:]", 5_400, "train[16200:16400]"),
    "resisc45": Dataset("resisc45", 45, "train[25200:]", 6_300, "train[18900:19100]"),
    "diabetic_retinopathy": Dataset("diabetic_retinopathy_detection/btgraham-300", 5, "test", 42_670, _VALIDATION),
    # Structured
    "clevr_count": Dataset("clevr", 8, "validation", 15_000, "train[63000:63200]", object_count),
    "clevr_dist": Dataset("clevr", 6, "validation", 15_000, "train[63000:63200]", nearest_object),
    "dmlab": Dataset("dmlab", 6, "test", 22_735, _VALIDATION),
    "kitti": Dataset("kitti", 4, "test", 711, _VALIDATION, nearest_vehicle),
    "dsprites_loc": _dsprites("label_x_position", 2),
    "dsprites_ori": _dsprites("label_orientation", 2.5),
    "smallnorb_azi": Dataset("smallnorb", 18, "test[50%:]", 12_150, "test[:200]", itemgetter("label_azimuth")),
    "smallnorb_ele": Dataset("smallnorb", 9, "test[50%:]", 12_150, "test[:200]", itemgetter("label_elevation")),
}
FGVC = {
    "cub": Dataset("caltech_birds2011", 200),
    "nabirds": Dataset(None, 555),
    "flowers": Dataset("oxford_flowers102", 102),
    "dogs": Dataset("stanford_dogs", 120),
    "cars": Dataset("cars196", 196),
}
BENCHMARKS = {"vtab": VTAB, "fgvc": FGVC}
