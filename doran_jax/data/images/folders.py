"""The layouts in which labelled images lie on a disk."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from doran_jax.config import DataConfig
from doran_jax.data import splits
from doran_jax.data.images.image_set import LABEL_COLUMNS, ImageSet, find_column, in_order
from doran_jax.data.tables import is_blank, read_table
from doran_jax.errors import UserError, require
from doran_jax.files import read_json, read_lines

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
UNDECODABLE_SUFFIXES = {".heic", ".heif", ".dng"}
"""Photos too, so they are reported rather than skipped as stray files."""
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
FILE_COLUMNS = ("file_name", "filename", "image", "path", "file")


def split_names(source: str) -> list[str]:
    return ["train", "test"] if (Path(source) / "train_test_split.txt").exists() else list(_splits(Path(source)))


def open_split(source: str, role: str, config: DataConfig) -> ImageSet:
    root = Path(source)
    require(root.exists(), f"{source} does not exist.")
    paths = _splits(root)
    path = paths.get(splits.find_split(role, paths) or "", root)
    table = path if path.suffix in (".csv", ".tsv", ".jsonl") else _metadata_file(path) or _metadata_file(root)
    if (root / "train_test_split.txt").exists():
        images = _cub(root, role)
    elif table and (labelled := _metadata(table, path if path.is_dir() else path.parent, config)):
        images = labelled
    elif path.is_dir():
        images = _class_folders(path)
    else:
        require(path.suffix in (".txt", ".json"), f"{source}: images come from a folder, a list or a table.")
        images = _json_split(path) if path.suffix == ".json" else _list_file(path)
    require(images.names, f"{source} has no images in a folder for each class, or in a list.")
    return images


def image_files(path: Path) -> list[Path]:
    """The images at any depth in a folder. Anything else stands for itself, and fails when it is read."""
    return (_images_under(path) if path.is_dir() else []) or [path]


def _splits(root: Path) -> dict[str, Path]:
    """A class may be called "train": a split's folder holds class folders, or images that a table labels."""

    def is_split(path: Path) -> bool:
        if not path.is_dir():
            return path.is_file()
        return bool(_metadata_file(path) or _metadata_file(root) or not _images_in(path.glob("*")))

    paths = {name: [root / f"{name}{suffix}" for suffix in (".txt", ".json", "")] for name in splits.EVERY_NAME}
    found = {name: next(filter(is_split, candidates), None) for name, candidates in paths.items()}
    return {name: path for name, path in found.items() if path}


def _metadata_file(folder: Path) -> Path | None:
    return next((folder / name for name in METADATA_FILES if (folder / name).is_file()), None)


def _metadata(table: Path, folder: Path, config: DataConfig) -> ImageSet | None:
    """The images in `folder` that a table labels. None if it has no labels, and leaves that to class folders."""
    file_columns = {*FILE_COLUMNS, config.column_names.get("image", "").casefold()} - {""}
    rows = list(read_table(table, lambda names: bool(file_columns & set(names)), encoding=config.encoding))
    columns = list({name: None for row in rows for name in row.cells})
    has_labels = "label" in config.column_names or set(LABEL_COLUMNS) & set(columns)
    if not has_labels and table.name in METADATA_FILES and not _images_in(folder.glob("*")):
        return None
    file = find_column(table, "image", FILE_COLUMNS, columns, config)
    label = find_column(table, "label", LABEL_COLUMNS, columns, config)
    labels = []
    for row in rows:
        name, value = row.cells.get(file), row.cells.get(label)
        require(
            isinstance(name, str) and not isinstance(value, list | dict), f"{row.where}: expected a file and one label."
        )
        labels.append(
            (table.parent / str(name).strip().replace("\\", "/"), "" if is_blank(value) else str(value).strip())
        )
    labelled = [(path, value) for path, value in labels if value and (table.parent == folder or folder in path.parents)]
    return dataclasses.replace(
        ImageSet.of_files(labelled, in_order({value for _, value in labelled})),
        unused_columns=[column for column in columns if column not in (file, label)],
        unlabelled=sorted(set(_images_under(folder)) - set(dict(labelled))) if table.name in METADATA_FILES else (),
    )


def _images_in(paths: Iterable[Path]) -> list[Path]:
    suffixes = SUFFIXES | UNDECODABLE_SUFFIXES
    return sorted(path for path in paths if path.suffix.lower() in suffixes and not _is_stray(path.name))


def _images_under(folder: Path) -> list[Path]:
    return [path for path in _images_in(folder.rglob("*")) if not any(map(_is_stray, path.relative_to(folder).parts))]


def _is_stray(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir"))


def _class_folders(root: Path) -> ImageSet:
    folders = [folder for folder in sorted(root.iterdir()) if not _is_stray(folder.name)]
    labelled = [(path, folder.name) for folder in folders for path in _images_under(folder)]
    classes = list(dict.fromkeys(label for _, label in labelled))
    are_splits = classes and set(classes) <= set(splits.EVERY_NAME)
    require(not are_splits, f"{root}: {' and '.join(classes)} are splits, but hold no class folders or metadata.csv.")
    return dataclasses.replace(ImageSet.of_files(labelled, classes), unlabelled=_images_in(folders))


def _numbered_paths(file: Path) -> list[tuple[Path, int]]:
    entries = []
    for where, line in read_lines(file):
        *path, label = line.rsplit(None, 1)
        require(path and label.isdecimal(), f"{where}: expected an image's path and a label from 0, not {line!r}.")
        entries.append((file.parent / path[0].replace("\\", "/"), int(label)))
    return entries


def _list_file(file: Path) -> ImageSet:
    """Labels are lines of classes.txt if there is one. Otherwise they run up to the largest in any list beside it."""
    entries, names = _numbered_paths(file), file.with_name("classes.txt")
    if names.exists():
        classes = [line for _, line in read_lines(names)]
        require(len(set(classes)) == len(classes), f"{names} names a class twice.")
    else:
        lists = [other for name in splits.EVERY_NAME if (other := file.with_name(f"{name}.txt")).exists()]
        largest = max((label for each in [entries, *map(_numbered_paths, lists)] for _, label in each), default=0)
        require(largest < 100_000, f"{file} has the label {largest}; labels must count from 0.")
        classes = list(map(str, range(largest + 1)))
    for path, label in entries:
        require(label < len(classes), f"{file} gives {path.name} the label {label}, past the end of {names}.")
    return ImageSet.of_files(((path, classes[label]) for path, label in entries), classes)


def _json_split(file: Path) -> ImageSet:
    """VPT's layout: `{image path: class id}` in train.json, val.json and test.json."""
    siblings = [other for name in splits.EVERY_NAME if (other := file.with_name(f"{name}.json")).exists()]
    lists = {path: read_json(path) for path in [file, *siblings]}
    for path, split in lists.items():
        ids = split.values() if isinstance(split, dict) else [None]
        require(all(isinstance(id, int | str) for id in ids), f"{path} must map each image's path to its class id.")
    first = next(iter(lists[file]), "")
    root = next((root for name in ("images", "Images") if ((root := file.parent / name) / first).exists()), file.parent)
    classes = in_order({str(id) for split in lists.values() for id in split.values()})
    return ImageSet.of_files(((root / path, str(id)) for path, id in lists[file].items()), classes)


def _cub(root: Path, split: str) -> ImageSet:
    """The layout of CUB-200-2011 and NABirds, whose class ids have gaps."""

    def table(name: str) -> dict[str, str]:
        rows = [(where, line.split(None, 1)) for where, line in read_lines(root / name)]
        for where, cells in rows:
            require(len(cells) == 2, f"{where}: expected an id and a value.")
        return {cells[0]: cells[1] for _, cells in rows}

    paths, class_ids, is_train = map(table, ("images.txt", "image_class_labels.txt", "train_test_split.txt"))
    used, names = in_order(set(class_ids.values())), table("classes.txt") if (root / "classes.txt").exists() else {}
    labels = {id: names.get(id, id) for id in used}
    labels = labels if len(set(labels.values())) == len(used) else {id: f"{id} {labels[id]}" for id in used}
    try:
        chosen = [image for image in paths if (is_train[image] == "1") == (split == "train")]
        labelled = [(root / "images" / paths[image], labels[class_ids[image]]) for image in chosen]
    except KeyError as image:
        raise UserError(f"{root}: image {image} of images.txt has no label or no split.") from None
    return ImageSet.of_files(labelled, list(labels.values()))
