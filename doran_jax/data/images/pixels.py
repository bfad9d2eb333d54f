"""Decoding and resizing one image."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from doran_jax.errors import UserError, require

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
CROP_MARGIN = 256 / 224
MOST_PIXELS, MOST_ASPECT = 250_000_000, 1000
# Pillow's own limit is below a phone's 200 megapixels.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or MOST_PIXELS, MOST_PIXELS)


def decode(contents: bytes, name: str) -> Image.Image:
    """Upright 8-bit RGB, with anything transparent laid on white."""
    too_large = f"{name} is too large: the limits are {MOST_PIXELS:,} pixels, and sides of {MOST_ASPECT} to 1."
    try:
        image: Image.Image = Image.open(io.BytesIO(contents), formats=FORMATS)
        short, long = sorted(image.size)
        require(short * long <= MOST_PIXELS and long <= MOST_ASPECT * short, too_large)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except (OSError, SyntaxError, ValueError):
        raise UserError(f"{name} is damaged, or is not one of {', '.join(FORMATS)}.") from None
    require(image.mode != "F", f"{name} has floating-point pixels, whose range is unknown. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values at 255.
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def crop_size(processor: dict[str, Any]) -> int | None:
    """If a preprocessor_config.json scales an image by its shorter side and takes the centre."""
    size = processor.get("size")
    crops = processor.get("do_center_crop") and isinstance(size, dict) and "shortest_edge" in size
    return processor["crop_size"]["height"] if crops else None


@dataclass(frozen=True)
class Preprocessing:
    size: int
    crop: bool
    """Scale the shorter side to `margin` times `size` and crop, rather than squash the image to a square."""
    resample: int
    rescale: float
    mean: list[float]
    std: list[float]
    margin: float = CROP_MARGIN

    @classmethod
    def of_checkpoint(cls, stored: dict[str, Any], size: int, crop: bool) -> "Preprocessing":
        """From a preprocessor_config.json, with the defaults of transformers' ViT processor."""
        normalised = stored.get("do_normalize", True)
        mean, std = (stored.get("image_mean", 0.5), stored.get("image_std", 0.5)) if normalised else (0.0, 1.0)
        rescale = stored.get("rescale_factor", 1 / 255) if stored.get("do_rescale", True) else 1.0
        mean, std = (np.broadcast_to(value, 3).tolist() for value in (mean, std))
        resample = stored.get("resample", int(Image.Resampling.BILINEAR))
        if not (cropped := crop_size(stored)):
            return cls(size, crop, resample, rescale, mean, std)
        return cls(size, True, resample, rescale, mean, std, stored["size"]["shortest_edge"] / cropped)

    def for_transformers(self) -> dict[str, Any]:
        square = {"height": self.size, "width": self.size}
        cropping = {"size": {"shortest_edge": self._shorter_side}, "do_center_crop": True, "crop_size": square}
        return {
            "image_processor_type": "ViTImageProcessor",
            "do_convert_rgb": True,
            "resample": self.resample,
            "rescale_factor": self.rescale,
            "image_mean": self.mean,
            "image_std": self.std,
        } | (cropping if self.crop else {"size": square})

    def pixels(self, image: Image.Image, draw: np.random.RandomState | None = None) -> np.ndarray:
        """`[size, size, 3]` bytes. With `draw`, a crop is placed and flipped at random; otherwise it is central."""
        if not self.crop:
            return np.asarray(image.resize((self.size, self.size), self.resample))
        width, height = (self._shorter_side * side // min(image.size) for side in image.size)
        scaled = np.asarray(image.resize((width, height), self.resample))
        top, left = (
            (draw.randint(spare + 1) if draw else spare // 2) for spare in (height - self.size, width - self.size)
        )
        return scaled[top : top + self.size, left : left + self.size][:, :: -1 if draw and draw.randint(2) else 1]

    @property
    def _shorter_side(self) -> int:
        return round(self.size * self.margin)
