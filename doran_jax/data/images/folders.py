"""The layouts in which labelled images lie on a disk."""

from collections.abc import Iterable
from pathlib import Path

from doran_jax.data.images.image_set import SPLIT_NAMES, ImageSet
from doran_jax.errors import UserError, require
from doran_jax.files import read_json, read_lines

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
UNDECODABLE_SUFFIXES = {".heic", ".heif", ".dng"}
"""Photos too, so they are reported rather than skipped as stray files."""
LIST_NAMES = (*SPLIT_NAMES["train"], *SPLIT_NAMES["test"], "train800", "val200")


def open_split(source: str, split: str) -> ImageSet:
    path = Path(source)
    require(path.exists(), f"{source} does not exist.")
    if (path / "train_test_split.txt").exists():
        images = _cub(path, split)
    elif (path := _split_of(path, split) or path).is_dir():
        images = _class_folders(path)
    else:
        require(path.suffix in (".txt", ".json"), f"{source}: images come from a folder, a .txt list or a .json split.")
        images = _json_split(path) if path.suffix == ".json" else _list_file(path)
    require(images.names, f"{source} has no images in a folder for each class, or in a list.")
    return images


def has_test_split(source: str) -> bool:
    return (Path(source) / "train_test_split.txt").exists() or _split_of(Path(source), "test") is not None


def validation_splits(source: str) -> tuple[str, str] | None:
    folder = Path(source)
    if _split_of(folder, "train800") and _split_of(folder, "val200"):
        return "train800", "val200"
    has_own = _split_of(folder, "val") not in (None, _split_of(folder, "test"))
    return ("train", "val") if has_own else None


def image_files(path: Path) -> list[Path]:
    """A file itself, or the images at any depth in a folder."""
    require(path.exists(), f"{path} does not exist.")
    files = _images_under(path) if path.is_dir() else [path]
    require(files, f"{path} holds no images.")
    return files


def _split_of(folder: Path, split: str) -> Path | None:
    def find(split: str) -> Path | None:
        candidates = [
            folder / f"{name}{suffix}" for name in SPLIT_NAMES.get(split, [split]) for suffix in (".txt", ".json", "")
        ]
        # A class may be called "train": a split's folder holds class folders, not images.
        return next((p for p in candidates if p.is_file() or (p.is_dir() and not _images_in(p.glob("*")))), None)

    return find(split) if folder.is_dir() else None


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
    return ImageSet.of_files(labelled, list(dict.fromkeys(label for _, label in labelled)))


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
        lists = [other for name in LIST_NAMES if (other := file.with_name(f"{name}.txt")).exists()]
        largest = max((label for each in [entries, *map(_numbered_paths, lists)] for _, label in each), default=0)
        require(largest < 100_000, f"{file} has the label {largest}; labels must count from 0.")
        classes = list(map(str, range(largest + 1)))
    for path, label in entries:
        require(label < len(classes), f"{file} gives {path.name} the label {label}, past the end of {names}.")
    return ImageSet.of_files(((path, classes[label]) for path, label in entries), classes)


def _json_split(file: Path) -> ImageSet:
    """VPT's layout: `{image path: class id}` in train.json, val.json and test.json."""
    siblings = [other for name in LIST_NAMES if (other := file.with_name(f"{name}.json")).exists()]
    splits = {path: read_json(path) for path in [file, *siblings]}
    for path, split in splits.items():
        ids = split.values() if isinstance(split, dict) else [None]
        require(all(isinstance(id, int | str) for id in ids), f"{path} must map each image's path to its class id.")
    first = next(iter(splits[file]), "")
    root = next((root for name in ("images", "Images") if ((root := file.parent / name) / first).exists()), file.parent)
    classes = _in_order({str(id) for split in splits.values() for id in split.values()})
    return ImageSet.of_files(((root / path, str(id)) for path, id in splits[file].items()), classes)


def _cub(root: Path, split: str) -> ImageSet:
    """The layout of CUB-200-2011 and NABirds, whose class ids have gaps."""

    def table(name: str) -> dict[str, str]:
        rows = [(where, line.split(None, 1)) for where, line in read_lines(root / name)]
        for where, cells in rows:
            require(len(cells) == 2, f"{where}: expected an id and a value.")
        return {cells[0]: cells[1] for _, cells in rows}

    paths, class_ids, is_train = map(table, ("images.txt", "image_class_labels.txt", "train_test_split.txt"))
    used, names = _in_order(set(class_ids.values())), table("classes.txt") if (root / "classes.txt").exists() else {}
    labels = {id: names.get(id, id) for id in used}
    labels = labels if len(set(labels.values())) == len(used) else {id: f"{id} {labels[id]}" for id in used}
    try:
        chosen = [image for image in paths if (is_train[image] == "1") == (split == "train")]
        labelled = [(root / "images" / paths[image], labels[class_ids[image]]) for image in chosen]
    except KeyError as image:
        raise UserError(f"{root}: image {image} of images.txt has no label or no split.") from None
    return ImageSet.of_files(labelled, list(labels.values()))


def _in_order(ids: set[str]) -> list[str]:
    return sorted(ids, key=lambda id: (len(id) if id.isdecimal() else 0, id))
