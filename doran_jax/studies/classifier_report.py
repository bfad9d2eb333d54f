"""The part of a run's report that shows where a classifier goes wrong."""

import collections
import contextlib
import functools
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from doran_jax.config import DataConfig
from doran_jax.data.images.image_set import ImageSet
from doran_jax.data.images.pixels import decode
from doran_jax.data.images.sources import open_images
from doran_jax.errors import UserError
from doran_jax.studies.page import Page
from doran_jax.tasks.class_scores import class_scores

MOST_PLOTTED_CLASSES = 100
MISTAKES_SHOWN = 12
THUMBNAIL_PIXELS = 160


def describe_classifier(page: Page, labels: list[str], predictions: list[dict[str, Any]], data: DataConfig) -> None:
    scores = class_scores(labels, predictions)
    page.heading("Classes")
    page.text(
        f"Macro-F1 is {scores['macro_f1']:.4f}. Always giving the commonest class scores {scores['majority']:.4f}."
    )
    _confusion_matrix(page, list(scores["per_class"]), predictions)
    weakest_first = sorted(scores["per_class"].items(), key=lambda pair: pair[1]["f1"])
    rows = [
        [label, *(f"{value:.3g}" if name != "examples" else value for name, value in by_name.items())]
        for label, by_name in weakest_first
    ]
    page.table("classes", ["Class", "Precision", "Recall", "F1", "Examples"], rows)

    mistakes = sorted((line for line in predictions if not line["correct"]), key=lambda line: -line["probability"])
    if mistakes := mistakes[:MISTAKES_SHOWN]:
        page.heading("Most confident mistakes")
        subject = "image" if "image" in mistakes[0] else "prompt"
        rows = [[m[subject][-300:], m["answer"], m["prediction"], f"{m['probability']:.3f}"] for m in mistakes]
        page.table("mistakes", ["Example", "Label", "Prediction", "Probability"], rows)
        if subject == "image":
            _thumbnails(page, mistakes, data)


def _confusion_matrix(page: Page, labels: list[str], predictions: list[dict[str, Any]]) -> None:
    pairs = collections.Counter((line["answer"], line["prediction"]) for line in predictions)
    if len(labels) > MOST_PLOTTED_CLASSES:
        confused = [label for pair, _ in pairs.most_common() if pair[0] != pair[1] for label in pair]
        labels = list(dict.fromkeys(confused + labels))[:MOST_PLOTTED_CLASSES]
        page.text(f"The matrix has the {MOST_PLOTTED_CLASSES} classes of the commonest confusions.")
    counts = np.array([[pairs[answer, prediction] for prediction in labels] for answer in labels])
    page.csv("confusion", ["Label", *labels], [[label, *row] for label, row in zip(labels, counts, strict=True)])
    with page.plot("confusion") as (axes,):
        side = 5 + len(labels) / 7
        axes.figure.set_size_inches(side + 1, side)
        axes.imshow(counts, cmap="Blues", norm="asinh")  # So that single mistakes show beside a large diagonal.
        names = [label[:30] for label in labels]
        axes.set_xticks(range(len(labels)), names, rotation=90, fontsize="small")
        axes.set_yticks(range(len(labels)), names, fontsize="small")
        axes.set(xlabel="Prediction", ylabel="Label")
        axes.grid(False)
        for row, column in np.argwhere(counts):
            colour = "white" if np.arcsinh(counts[row, column]) > np.arcsinh(counts.max()) / 2 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize="x-small")


def _thumbnails(page: Page, mistakes: list[dict[str, Any]], data: DataConfig) -> None:
    @functools.cache
    def held_out() -> ImageSet:
        source = data.train if data.validate or data.eval == "auto" else data.eval
        for role in ("val200", "validation", "train") if data.validate else ("test",):
            with contextlib.suppress(UserError):
                if mistakes[0]["image"] in (images := open_images(str(source), role, data)).names:
                    return images
        return ImageSet([], [], [], bytes)

    def thumbnail(name: str) -> Image.Image | None:
        try:
            contents = (
                Path(name).read_bytes() if Path(name).is_file() else held_out().read(held_out().names.index(name))
            )
            image = decode(contents, name)
        except (ValueError, OSError, UserError):  # A report is often made away from the data.
            return None
        image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
        return image

    shown = [(line, image) for line in mistakes if (image := thumbnail(line["image"]))]
    if len(shown) < len(mistakes):
        page.text(f"{len(mistakes) - len(shown)} of these images can no longer be read.")
    if not shown:
        return
    with page.plot("mistakes", len(shown)) as panels:
        panels[0].figure.set_size_inches(panels[0].figure.get_size_inches() / 2)
        for axes, (line, image) in zip(panels, shown, strict=True):
            axes.imshow(image)
            axes.set_title(
                f"{line['answer'][:30]}\nas {line['prediction'][:30]}, {line['probability']:.2f}", size="small"
            )
            axes.axis("off")
