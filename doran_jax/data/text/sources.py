"""What a `--data.train` or `--data.eval` value means for text."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from doran_jax.data.text import commonsense
from doran_jax.data.text.bookings import bookings
from doran_jax.data.text.records import Record, read_records
from doran_jax.errors import require

BOOKINGS, COMMONSENSE = "builtin:bookings", "builtin:commonsense"


def text_tasks(source: str, split: str, columns: Mapping[str, str]) -> dict[str, Iterable[Record]]:
    """The records of each task in a source. A file is one task, whatever the split."""
    if source == BOOKINGS:
        return {"bookings": bookings(split)}
    if source == COMMONSENSE:
        files = commonsense.files(split)
    elif (path := Path(source)).is_dir():
        files = _split_files(path, split)
        require(files, f"{source} has no {split}.json, .jsonl, .csv or .parquet, in itself or in a folder per task.")
    else:
        require(not source.startswith("builtin:"), f"{source} is neither {BOOKINGS} nor {COMMONSENSE}.")
        files = {path.parent.name if path.stem == split else path.stem: path}
    return {task: read_records(file, columns) for task, file in files.items()}


def has_test_split(source: str) -> bool:
    return source in (BOOKINGS, COMMONSENSE) or bool(Path(source).is_dir() and _split_files(Path(source), "test"))


def validation_split(source: str) -> str | None:
    return next((name for name in ("validation", "val") if _split_files(Path(source), name)), None)


def needs_download(source: str) -> bool:
    return source == COMMONSENSE and not commonsense.cached_path(commonsense.TRAIN_FILE).exists()


def _split_files(folder: Path, split: str) -> dict[str, Path]:
    names = [f"{split}.{suffix}" for suffix in ("json", "jsonl", "csv", "tsv", "parquet")]
    found = [file for name in names for file in folder.glob(name)]
    found = found or sorted(file for name in names for file in folder.glob(f"[!.]*/{name}"))
    files = {file.parent.name: file for file in found}
    require(len(files) == len(found), f"{folder} has a {split} file in two formats. Keep one.")
    return files
