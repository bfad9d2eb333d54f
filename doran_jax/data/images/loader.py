"""Labelled images, checked once and then decoded on demand."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from doran_jax.data.images.image_set import ImageSet
from doran_jax.data.images.pixels import Preprocessing, decode
from doran_jax.errors import require

CACHE_BYTES = 2**30
"""Images are kept up to this much, before or after resizing, whichever is smaller. The rest are decoded at each use."""


class ImageLoader:
    def __init__(
        self, images: ImageSet, chosen: Sequence[int], classes: list[str], preprocessing: Preprocessing, cache: bool
    ) -> None:
        """Decodes each `chosen` image, so that a bad one is named now rather than hours later."""
        self.images, self.chosen, self.preprocessing = images, chosen, preprocessing
        ids = {name: id for id, name in enumerate(classes)}
        for index in chosen:
            label = images.labels[index]
            require(label in ids, f"{images.names[index]} has the label {label!r}, which training did not have.")
        self.labels = np.array([ids[images.labels[index]] for index in chosen], np.int32)
        self.cached: dict[int, np.ndarray] = {}
        room, digest = cache * CACHE_BYTES // (3 * preprocessing.size**2), hashlib.sha256(self.labels.tobytes())

        def check(position: int) -> bytes:
            contents = images.read(chosen[position])
            image = decode(contents, self.name(position))
            if position < room:
                small = image.width * image.height < preprocessing.size**2
                self.cached[position] = np.asarray(image) if small else preprocessing.pixels(image)
            return hashlib.sha256(contents).digest()

        with ThreadPoolExecutor() as pool:
            for start in range(0, len(chosen), 1024):
                digest.update(b"".join(pool.map(check, range(len(chosen))[start : start + 1024])))
        self.fingerprint = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.chosen)

    def name(self, position: int) -> str:
        return self.images.names[self.chosen[position]]

    def pixels(self, positions: Iterable[int], seed: Sequence[int] | None = None) -> np.ndarray:
        """With a seed, each image's augmentation is a pure function of it and the image's position."""

        def load(position: int) -> np.ndarray:
            if (kept := self.cached.get(position)) is not None:
                resized = kept.shape[:2] == (self.preprocessing.size,) * 2
                return kept if resized else self.preprocessing.pixels(Image.fromarray(kept))
            image = decode(self.images.read(self.chosen[position]), self.name(position))
            return self.preprocessing.pixels(image, np.random.RandomState([*seed, position]) if seed else None)

        with ThreadPoolExecutor() as pool:
            return np.stack(list(pool.map(load, positions)))
