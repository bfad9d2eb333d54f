"""One split of an image dataset, wherever it is stored."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from doran_jax.config import DataConfig
from doran_jax.data.tables import column_name
from doran_jax.errors import UserError

LABEL_COLUMNS = ("label", "labels", "category", "class", "fine_label")


@dataclass(frozen=True)
class ImageSet:
    names: list[str]
    labels: list[str]
    classes: list[str]
    """Every label that the source knows, in order, whether or not this split has it."""
    read: Callable[[int], bytes]
    unused_columns: Sequence[str] = ()
    unlabelled: Sequence[Path] = ()
    """Images that lie among the others, but have no class."""

    @classmethod
    def of_files(cls, labelled: Iterable[tuple[Path, str]], classes: list[str]) -> "ImageSet":
        pairs = list(labelled)
        paths, labels = [path for path, _ in pairs], [label for _, label in pairs]
        return cls(list(map(str, paths)), labels, classes, lambda index: paths[index].read_bytes())


def in_order(labels: set[str]) -> list[str]:
    return sorted(labels, key=lambda label: (len(label) if label.isdecimal() else 0, label))


def find_column(table: object, part: str, usual: Sequence[str], present: Collection[str], config: DataConfig) -> str:
    wanted = [column_name(config.column_names[part])] if part in config.column_names else usual
    by_name = {column_name(column): column for column in present}
    if found := next((by_name[name] for name in wanted if name in by_name), None):
        return found
    raise UserError(f"{table} has the columns {list(present)}, and no {wanted[0]!r}. Give --data.columns {part}=YOURS.")
