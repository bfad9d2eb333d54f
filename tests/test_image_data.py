"""Image files, folder layouts, and TensorFlow Datasets."""

import inspect
import io
import json
import re
import sys
import tomllib

import numpy as np
import pyarrow.parquet
import pytest
import tensorflow_datasets as tfds
import tiny
from PIL import Image

from doran_jax import UserError
from doran_jax.config import DataConfig
from doran_jax.data.images import loader
from doran_jax.data.images.benchmarks import FGVC, VTAB, Dataset
from doran_jax.data.images.pixels import Preprocessing, decode
from doran_jax.data.images.sources import has_test_split, open_images


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("contents", "colour"),
    [
        (saved(Image.new("L", (4, 4), 90)), (90, 90, 90)),
        (saved(Image.new("RGB", (4, 4), (255, 0, 51)).convert("P")), (255, 0, 51)),
        (saved(Image.new("P", (4, 4), 0), transparency=0), (255, 255, 255)),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 255, 51))), (204, 204, 255)),
        (saved(Image.new("CMYK", (8, 8), (255, 0, 255, 0)), "JPEG"), (0, 255, 0)),
        (saved(Image.fromarray(np.full((4, 4), 257 * 100, np.uint16))), (100, 100, 100)),
    ],
    ids=["grey", "palette", "transparent palette", "rgba", "cmyk", "16-bit"],
)
def test_every_mode_becomes_the_right_rgb(contents, colour):
    np.testing.assert_allclose(decode(contents, "").getpixel((1, 1)), colour, atol=1)


def test_a_photo_taken_sideways_is_turned_upright():
    upright, exif = np.random.default_rng(0).integers(0, 255, (6, 4, 3), np.uint8), Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(decode(saved(Image.fromarray(np.rot90(upright)), exif=exif), ""), upright)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((16_320, 12_240), "damaged"),
        ((20_000, 13_000), "too large"),
        ((10**6, 10**6), "too large"),
        ((1, 1001), "too large"),
    ],
)
def test_an_enormous_image_is_refused_from_its_header_but_not_a_phones_largest(size, message):
    with pytest.raises(UserError, match=rf"huge.pbm is {message}"):
        decode(b"P4 %d %d " % size, "huge.pbm")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return str(folder)


def listing(source, split):
    images = open_images(source, split)
    return [(images.read(index).decode(), label) for index, label in enumerate(images.labels)], images.classes


def test_class_folders_skip_stray_files_and_may_have_a_class_called_train(tmp_path):
    stray = dict.fromkeys(
        [".DS_Store", "bus/Thumbs.db", "bus/._a.jpg", ".ipynb_checkpoints/a.png", "__MACOSX/a.jpg"], ""
    )
    source = write(tmp_path, {"bus/a.JPG": "A", "train/b.png": "B"} | stray)
    assert listing(source, "train") == ([("A", "bus"), ("B", "train")], ["bus", "train"])
    assert not has_test_split(source)


def test_vtab_lists_share_one_label_map(tmp_path):
    lists = {"train800val200.txt": "\ufeffmy images/a.jpg 1\r\n\r\n", "test.txt": "b.jpg 2\n"}
    source = write(tmp_path, {"my images/a.jpg": "A", "b.jpg": "B"} | lists)
    assert listing(source, "train") == ([("A", "1")], ["0", "1", "2"])
    write(tmp_path, {"classes.txt": "x\ny\nz\n", "bad.txt": "b.jpg 1\nb.jpg\n"})
    assert listing(f"{source}/test.txt", "train") == listing(source, "test") == ([("B", "z")], ["x", "y", "z"])
    with pytest.raises(UserError, match=r"bad.txt, line 2"):
        listing(f"{source}/bad.txt", "train")


def test_cub_layout_with_gaps_in_its_class_ids(tmp_path):
    tables = {
        "images.txt": "u a.jpg\nv b.jpg\nw c.jpg",
        "image_class_labels.txt": "u 10\nv 9\nw 295",
        "train_test_split.txt": "u 1\nv 1\nw 0",
        "classes.txt": "0 Birds\n9 Wren\n10 Blue Jay\n295 Owl",
    }
    source = write(tmp_path, {f"images/{name}.jpg": name for name in "abc"} | tables)
    assert listing(source, "train") == ([("a", "Blue Jay"), ("b", "Wren")], ["Wren", "Blue Jay", "Owl"])
    assert listing(source, "test")[0] == [("c", "Owl")]


def test_json_splits(tmp_path):
    splits = {"train.json": '{"a.jpg": 10}', "val.json": '{"a.jpg": 1}', "test.json": '{"b.jpg": 2}'}
    source = write(tmp_path, {"Images/a.jpg": "A", "Images/b.jpg": "B"} | splits)
    assert listing(source, "train") == ([("A", "10")], ["1", "2", "10"])
    assert listing(source, "test")[0] == [("B", "2")]


@pytest.mark.parametrize("crop", [False, True])
@pytest.mark.parametrize("size", [8, 96])
def test_a_set_larger_than_the_cache_gives_the_same_pixels(photos, monkeypatch, size, crop):
    def make_loader():
        images = open_images(str(photos), "train")
        return loader.ImageLoader(images, range(21), images.classes, Preprocessing.of_checkpoint({}, size, crop), True)

    whole = make_loader()
    monkeypatch.setattr(loader, "CACHE_BYTES", 4 * size * size * 3)
    part = make_loader()
    assert (len(whole.cached), len(part.cached)) == (21, 4)
    np.testing.assert_array_equal(part.pixels(range(21)), whole.pixels(range(21)))


@pytest.fixture(autouse=True)
def no_bucket(monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


class TinyLights(tfds.core.GeneratorBasedBuilder):
    """Pixels of 0 or 1, as dSprites has."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["off", "on"])}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples(810), "validation": self._generate_examples(200)}

    def _generate_examples(self, count):
        for index in range(count):
            yield index, {"image": io.BytesIO(saved(Image.new("L", (8, 8), index % 2))), "label": index % 2}


def test_array_records_are_prepared_and_read_without_tensorflow(vision_flags, tmp_path, monkeypatch):
    monkeypatch.setitem(VTAB, "lights", Dataset("tiny_lights", 2, "train[800:]", 10, "validation[:200]", None, True))
    assert "Run `doran prepare vtab:lights`" in tiny.refusal("plan", *vision_flags, "--data.train", "vtab:lights")
    tiny.doran("prepare", "vtab:lights")
    sizes = {"tfds:tiny_lights": 810, "tfds:tiny_lights:train[:5]": 5, "vtab:lights": 1000, "vtab:lights:val200": 200}
    assert {source: len(open_images(source, "train").labels) for source in sizes} == sizes
    assert len(open_images("tfds:tiny_lights", "test").labels) == 200

    tiny.doran("train", *vision_flags, "--data.train", "vtab:lights", "--workdir", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["examples"], results["accuracy"], results["labels"]) == (10, 1, ["off", "on"])
    assert "tensorflow" not in sys.modules

    monkeypatch.setitem(VTAB, "lights", Dataset("tiny_lights", 2, "train[800:]", 11, "validation[:200]"))
    assert "test has 10 rows; the protocol has 11" in tiny.refusal("prepare", "vtab:lights")


def blank_row(features):
    """A row with the builder's features, each at its largest class."""
    if isinstance(features, tfds.features.Sequence):
        row = blank_row(features.feature)
        return {name: [value] * 10 for name, value in row.items()} if isinstance(row, dict) else [row]
    if isinstance(features, tfds.features.FeaturesDict):
        return {name: blank_row(feature) for name, feature in features.items()}
    if isinstance(features, tfds.features.ClassLabel):
        return (features.num_classes or 1) - 1
    return np.full(features.shape, 50.0) if isinstance(features, tfds.features.Tensor) else None


@pytest.mark.parametrize("name", [name for name, dataset in (VTAB | FGVC).items() if dataset.tfds])
def test_each_benchmark_task_fits_its_installed_builder(name):
    dataset = (VTAB | FGVC)[name]
    features = tfds.builder(dataset.tfds).info.features
    assert isinstance(features["image"], tfds.features.Image)
    row = blank_row(features)
    assert (dataset.label(row) if dataset.label else row["label"]) == dataset.classes - 1


def test_the_prepare_extra_has_what_the_builders_import():
    builders = [type(tfds.builder(dataset.tfds)) for dataset in (VTAB | FGVC).values() if dataset.tfds]
    sources = "".join(inspect.getsource(inspect.getmodule(cls)) for cls in [tfds.core.DatasetBuilder, *builders])
    imported = set(re.findall(r"(?:lazy_imports\.|import )(cv2|h5py|importlib_resources|tensorflow)\b", sources))
    extra = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["prepare"]
    assert imported and {"opencv-python-headless" if name == "cv2" else name for name in imported} <= set(extra)


def test_label_rules_at_their_thresholds():
    def labels(task, rows):
        return [VTAB[task].label(row) for row in rows]

    depths = [0.1, 8, 8.01, 8.5, 8.51, 9, 9.01, 9.5, 9.51, 10, 10.01, 100]
    scenes = [{"objects": {"pixel_coords": [[0, 0, 100], [0, 0, depth]]}} for depth in depths]
    assert labels("clevr_dist", scenes) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert labels("clevr_count", [{"objects": {"size": [0] * count}} for count in (3, 10)]) == [0, 7]
    streets = [{"type": [3, 2], "location": [[0, 0, 1], [0, 0, depth]]} for depth in (8, 8.01, 20, 20.01, 999)]
    streets += [{"type": [3], "location": [[0, 0, 1]]}, {"type": [], "location": []}]
    assert labels("kitti", [{"objects": street} for street in streets]) == [0, 1, 1, 2, 2, 3, 3]
    assert labels("dsprites_loc", [{"label_x_position": x} for x in (0, 1, 2, 31)]) == [0, 0, 1, 15]
    assert labels("dsprites_ori", [{"label_orientation": x} for x in (2, 3, 4, 5, 39)]) == [0, 1, 1, 2, 15]
    assert (len(VTAB), len(FGVC)) == (19, 5)


@pytest.mark.parametrize("one_table", [False, True])
def test_a_metadata_file_gives_the_labels(one_table, tmp_path):
    rows = [("train", "a", "007"), ("train", "b", "owl"), ("test", "c", "owl")]
    source = write(tmp_path, {f"{split}/{name}.png": name for split, name, _ in rows} | {"train/extra.png": ""})
    with pytest.raises(UserError, match="test and train are splits"):
        listing(source, "train")
    for split, name, label in rows:
        table = tmp_path / ("" if one_table else split) / "metadata.csv"
        start = table.read_text() if table.exists() else "file_name,label\n"
        table.write_text(f"{start}{f'{split}/' * one_table}{name}.png,{label}\n")
    assert listing(source, "train") == ([("a", "007"), ("b", "owl")], ["owl", "007"])
    assert listing(source, "test")[0] == [("c", "owl")] and has_test_split(source)
    assert [path.name for path in open_images(source, "train").unlabelled] == ["extra.png"]


def test_images_in_parquet(tmp_path):
    features = {"img": {"_type": "Image"}, "kind": {"names": ["ant", "bee"], "_type": "ClassLabel"}}
    (tmp_path / "data").mkdir()
    for split, ids in {"train": [1, 0], "test": [1]}.items():
        columns = {"img": [{"bytes": f"{split}{id}".encode(), "path": "x.png"} for id in ids], "kind": ids}
        table = pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
        pyarrow.parquet.write_table(table, tmp_path / f"data/{split}-00000-of-00001.parquet")
    with pytest.raises(UserError, match=r"--data\.columns label=YOURS"):
        open_images(str(tmp_path), "train")
    train, test = (open_images(str(tmp_path), role, DataConfig(columns=("label=kind",))) for role in ("train", "test"))
    assert (train.labels, train.classes, train.read(1), test.read(0)) == (
        ["bee", "ant"],
        ["ant", "bee"],
        b"train0",
        b"test1",
    )
