"""Labelled images, checked once and then decoded on demand."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from doran_jax.data.images.image_set import ImageSet
from doran_jax.data.images.pixels import Preprocessing, decode
from doran_jax.data.row_notes import RowNotes
from doran_jax.errors import UserError, require

CACHE_BYTES = 2**30
"""Images are kept up to this much, before or after resizing, whichever is smaller. The rest are decoded at each use."""


class _Checked(NamedTuple):
    file_digest: bytes
    pixel_digest: bytes
    pixels: np.ndarray | None


class ImageLoader:
    def __init__(
        self,
        images: ImageSet,
        chosen: Sequence[int],
        classes: list[str],
        preprocessing: Preprocessing,
        cache: bool,
        notes: RowNotes | None = None,
    ) -> None:
        """Decodes each `chosen` image, so that bad ones are named now rather than hours later."""
        self.images, self.preprocessing = images, preprocessing
        notes = notes or RowNotes()
        ids = {name: id for id, name in enumerate(classes)}
        room = cache * CACHE_BYTES // (3 * preprocessing.size**2)

        def check(position: int) -> _Checked | str:
            name, label = images.names[chosen[position]], images.labels[chosen[position]]
            try:
                require(label in ids, f"{name} has the label {label!r}, which training did not have.")
                contents = images.read(chosen[position])
                image = decode(contents, name)
            except (UserError, OSError) as error:
                return str(error) if isinstance(error, UserError) else f"{name} is not an image: {error.strerror}."
            pixels = None
            if position < room:
                is_small = image.width * image.height < preprocessing.size**2
                pixels = np.asarray(image) if is_small else preprocessing.pixels(image)
            pixel_digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
            return _Checked(hashlib.sha256(contents).digest(), pixel_digest, pixels)

        good: dict[int, _Checked] = {}
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(chosen), 1024):
                positions = range(len(chosen))[start : start + 1024]
                for position, outcome in zip(positions, pool.map(check, positions), strict=True):
                    if isinstance(outcome, str):
                        notes.add_bad(images.names[chosen[position]], outcome)
                    else:
                        good[chosen[position]] = outcome
        notes.require_no_bad_rows()
        self.chosen = list(good)
        self.labels = np.array([ids[images.labels[index]] for index in good], np.int32)
        self.cached = {position: each.pixels for position, each in enumerate(good.values()) if each.pixels is not None}
        self.pixel_digests = [each.pixel_digest for each in good.values()]
        """Equal for images that look the same, however they were saved."""
        file_digests = b"".join(each.file_digest for each in good.values())
        self.fingerprint = hashlib.sha256(self.labels.tobytes() + file_digests).hexdigest()[:16]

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
