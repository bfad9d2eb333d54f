"""Flags, and the config file that they override."""

import argparse
import dataclasses
import importlib.util
import runpy
import traceback
from pathlib import Path
from typing import Any, TypeVar

import tyro

from doran_jax.config import Config
from doran_jax.errors import UserError, require

T = TypeVar("T")
Switch = tyro.conf.FlagCreatePairsOff[bool]
"""A flag with no opposite."""


def parse(
    kind: type[T], command: str, flags: list[str], default: Any = tyro.MISSING_NONPROP, description: str | None = None
) -> T:
    return tyro.cli(kind, prog=f"doran {command}", args=flags, default=default, description=description)


def split_config(flags: list[str]) -> tuple[str | None, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    known, rest = parser.parse_known_args(flags)
    return known.config, rest


def parse_config(command: str, flags: list[str], description: str | None = None) -> Config:
    path, flags = split_config(flags)
    return override(read_config(path, Config) if path else Config(), command, flags, description)


def override(default: Config, command: str, flags: list[str], description: str | None = None) -> Config:
    config = parse(Config, command, flags, default, description)
    given = {flag.partition("=")[0] for flag in flags}
    if "--epochs" in given and "--steps" not in given:
        config = dataclasses.replace(config, steps=None)  # The file's steps would otherwise outrank the flag.
    if "--model" in given and "--revision" not in given:
        config = dataclasses.replace(config, revision=None)
    return config


def ready_configs() -> dict[str, Path]:
    """The files of configs/, by name, as installed with the package."""
    package = importlib.util.find_spec("doran_jax.configs")
    return {file.stem: file for file in sorted(Path(str(package.origin)).parent.rglob("[!_]*.py"))} if package else {}


def read_config(path: str, kind: type[T], function: str = "get_config") -> T:
    """Runs a Python file, and returns what its `function` gives."""
    if not Path(path).is_file():
        ready = ready_configs()
        require(path in ready, f"--config {path} does not exist. The ready ones are: {', '.join(ready)}.")
        path = str(ready[path])
    require(path.endswith(".py"), f"{path} must be a Python file that defines {function}().")
    try:
        names = runpy.run_path(path)
        require(function in names, f"it does not define {function}().")
        config = names[function]()
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{path}{f', line {lines[-1]}' if lines else ''}: {cause}") from None
    require(isinstance(config, kind), f"{path}: {function}() must return a {kind.__name__} for this command.")
    return config
