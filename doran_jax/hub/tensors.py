"""Safetensors files, which are read one tensor or one slice at a time."""

import hashlib
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the name bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from doran_jax.errors import UserError, require
from doran_jax.files import read_json

FLOATS = ("BF16", "F16", "F32", "F64")


def write_tensors(file: Path, tensors: dict[str, np.ndarray]) -> None:
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"Could not write {file.name}: {error}") from None
    file.chmod(file.parent.stat().st_mode & 0o666)  # Safetensors lets only the owner read it, so a server could not.


class Tensors:
    """The tensors of one or more files. A file is mapped only during a read, so it adds nothing to resident memory."""

    def __init__(self, files: list[Path]) -> None:
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for file in files:
            try:
                with safe_open(file, "numpy") as opened:
                    for name in opened.keys():  # noqa: SIM118
                        self.files[name], self.shapes[name] = file, tuple(opened.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise UserError(f"{file} is missing, cut short or damaged ({error}). Get it again.") from None

    @classmethod
    def of_model(cls, folder: Path) -> "Tensors":
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if single.exists():
            return cls([single])
        require(index.exists(), f"{folder} has no model.safetensors. Pickled .bin weights are never loaded.")
        return cls([folder / name for name in sorted(set(read_json(index)["weight_map"].values()))])

    def read(self, name: str, index: Any = ()) -> np.ndarray:
        with safe_open(self.files[name], "numpy") as opened:
            tensor = opened.get_slice(name)
            require(tensor.get_dtype() in FLOATS, f"{name} is quantized ({tensor.get_dtype()}), which is unsupported.")
            return tensor[index] if index else opened.get_tensor(name)

    def read_raw(self, name: str) -> np.ndarray:
        with safe_open(self.files[name], "numpy") as opened:
            return opened.get_tensor(name)

    def fingerprint(self, names: list[str]) -> str:
        """Hashes the first, middle and last row of each tensor, which tells fine-tunes apart without a full read."""
        digest = hashlib.sha256()
        for name in names:
            rows, *rest = self.shapes[name]
            for index in [(slice(row, row + 1),) for row in (0, rows // 2, rows - 1)] if rest else [()]:
                digest.update(self.read(name, index).astype("<f4").tobytes())
        return digest.hexdigest()[:16]
