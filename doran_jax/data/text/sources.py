"""What a `--data.train` or `--data.eval` value means for text."""

import functools
import glob
import itertools
from collections.abc import Iterable
from pathlib import Path

from doran_jax.data import hub_datasets, splits
from doran_jax.data.hub_datasets import HUB_PREFIX
from doran_jax.data.tables import COMPRESSIONS, FORMATS, table_format
from doran_jax.data.text import commonsense
from doran_jax.data.text.bookings import bookings
from doran_jax.data.text.reader import Reader
from doran_jax.data.text.records import Record
from doran_jax.errors import UserError, require

BOOKINGS, COMMONSENSE = "builtin:bookings", "builtin:commonsense"

TaskFiles = dict[str, list[str]]


def needs_download(source: str) -> bool:
    return source == COMMONSENSE and not commonsense.cached_path(commonsense.TRAIN_FILE).exists()


class TextSource:
    def __init__(self, name: str) -> None:
        is_known = name in (BOOKINGS, COMMONSENSE) or not name.startswith("builtin:")
        require(is_known, f"{name} is neither {BOOKINGS} nor {COMMONSENSE}.")
        self.name = name

    @property
    def split_names(self) -> list[str]:
        """A file, a pattern and a chosen split have none: they are read whole, in any role."""
        if self.name in (BOOKINGS, COMMONSENSE):
            return ["train", "test"]
        return [] if hub_datasets.chosen_split(self.name) else list(self._splits)

    def tasks(self, role: str, reader: Reader) -> dict[str, Iterable[Record]]:
        """The records of each task."""
        if self.name == BOOKINGS:
            return {"bookings": bookings(role)}
        if self.name == COMMONSENSE:
            return {task: reader.read([path]) for task, path in commonsense.files(role).items()}
        return {task: reader.read(self._local(files)) for task, files in self._files(role).items()}

    def unread_files(self) -> list[str]:
        """Tables in the folder that belong to no split."""
        if not self._tables:
            return []
        in_splits = {Path(file) for tasks in self._splits.values() for file in itertools.chain(*tasks.values())}
        return [str(path) for path in self._tables if path not in in_splits and table_format(path) != ".txt"]

    def _local(self, files: list[str]) -> list[Path]:
        is_remote = self.name.startswith(HUB_PREFIX)
        return [hub_datasets.download(self.name, file) if is_remote else Path(file) for file in files]

    def _files(self, role: str) -> TaskFiles:
        if not self._splits:
            path = Path(self.name)
            matches = [self.name] if path.exists() else sorted(glob.glob(self.name, recursive=True))
            require(matches, f"{self.name} does not exist.")
            return {path.parent.name if path.stem == role or len(matches) > 1 else path.stem: matches}
        split = hub_datasets.chosen_split(self.name) or splits.find_split(role, self._splits)
        if not split and list(self._splits) == ["train"]:  # The name that `datasets` gives to files of any other name.
            files = itertools.chain(*self._splits["train"].values())
            split = None if any("train" in file.removeprefix(self.name) for file in files) else "train"
        require(split, f"{self.name} has no {role} split, only {', '.join(self._splits)}. Name the one to use.")
        return self._splits[str(split)]

    @functools.cached_property
    def _splits(self) -> dict[str, TaskFiles]:
        if self.name.startswith(HUB_PREFIX):
            return self._hub_splits()
        if not Path(self.name).is_dir():
            return {}
        named = {name: tasks for name in splits.EVERY_NAME if (tasks := self._named_files(name))}
        if not named:
            return self._hub_splits()
        others = [path for path in self._tables if _stem(path) not in named]
        if any(name in path.name for path in others for name in splits.EVERY_NAME):  # Shards, beside a whole split.
            return self._hub_splits() | named
        return named

    def _hub_splits(self) -> dict[str, TaskFiles]:
        task = Path(self.name.removeprefix(HUB_PREFIX).partition(":")[0]).name
        return {split: {task: files} for split, files in hub_datasets.split_files(self.name).items()}

    @functools.cached_property
    def _tables(self) -> list[Path]:
        """In the folder, or one level down."""
        folder = Path(self.name)
        paths = [*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")] if folder.is_dir() else []
        return sorted(path for path in paths if table_format(path) in FORMATS)

    def _named_files(self, split: str) -> TaskFiles:
        """`SPLIT.jsonl` and the like, in the folder or else in a folder for each task."""
        found = [path for path in self._tables if _stem(path) == split]
        found = [path for path in found if path.parent == Path(self.name)] or found
        found = [path for path in found if table_format(path) != ".txt"] or found
        files = {path.parent.name: [str(path)] for path in found}
        if len(files) < len(found):
            raise UserError(f"{self.name} has a {split} file in two formats. Keep one.")
        return files


def _stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() in COMPRESSIONS else path.stem
