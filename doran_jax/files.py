"""JSON files and whole-or-nothing writes, on a local disk or at a gs:// path."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from etils import epath

from doran_jax.errors import UserError, require

PARTIAL = ".partial-"


def is_remote(path: os.PathLike[str] | str) -> bool:
    return "://" in os.fspath(path)


def absolute_path(path: os.PathLike[str] | str) -> epath.Path:
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def cache_folder(name: str) -> Path:
    """Where downloads and compiled programs are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "doran_jax" / name


def read_json(path: os.PathLike[str] | str) -> Any:
    try:
        return json.loads(epath.Path(path).read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def read_versioned(path: os.PathLike[str] | str, key: str, newest: int, kind: str) -> dict[str, Any]:
    """A record of ours, told from other JSON by its `key`, in a format up to `newest`."""
    record = read_json(path)
    require(isinstance(record, dict) and {"format", key} <= record.keys(), f"{path} is not {kind}.")
    require(record["format"] <= newest, f"{path} has format {record['format']}; upgrade doran-jax to open it.")
    return record


def read_lines(path: Path, strip: bool = True) -> list[tuple[str, str]]:
    """Each line that is not blank, after its place for messages."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    numbered = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    return [(f"{path}, line {number}", line.strip() if strip else line) for number, line in numbered]


def write_bytes(path: os.PathLike[str] | str, contents: bytes) -> None:
    """A reader finds the old file or the new one, never a part. Object stores give that by themselves."""
    if is_remote(path):
        epath.Path(path).write_bytes(contents)
        return
    partial = Path(f"{path}.{os.getpid()}.partial")  # A sweep's workers write the same file.
    with partial.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_text(path: os.PathLike[str] | str, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))  # A file's name need not be UTF-8.


def write_json(path: os.PathLike[str] | str, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def json_lines(rows: Iterable[Any]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@contextlib.contextmanager
def new_folder(path: str) -> Iterator[Path]:
    """Yields a scratch folder that becomes `path` once it is complete. Nothing existing is overwritten."""
    require(not is_remote(path), f"{path} is remote. Write to a local folder, then copy it.")
    target = Path(path).expanduser().resolve()
    exists = target.exists()
    is_empty = target.is_dir() and all(entry.name.startswith(PARTIAL) for entry in target.iterdir())
    require(not exists or is_empty, f"{path} exists and is not empty.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists is filled rather than replaced: it may be a mounted volume, or the working directory.
    with tempfile.TemporaryDirectory(dir=target if exists else target.parent, prefix=PARTIAL) as scratch:
        folder = Path(scratch) / "folder"
        folder.mkdir()
        yield folder
        for made in list(folder.iterdir()) if exists else [folder]:
            made.rename(target / made.relative_to(folder))
