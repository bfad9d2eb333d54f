"""Flags, and the config file that they override."""

import argparse
import dataclasses
import runpy
from pathlib import Path
from typing import Any, TypeVar

import tyro

from doran_jax.config import Config
from doran_jax.errors import UserError, require

T = TypeVar("T")


def parse(kind: type[T], command: str, flags: list[str], default: Any = tyro.MISSING_NONPROP) -> T:
    return tyro.cli(kind, prog=f"doran {command}", args=flags, default=default)


def split_config(flags: list[str]) -> tuple[str | None, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    known, rest = parser.parse_known_args(flags)
    return known.config, rest


def parse_config(command: str, flags: list[str]) -> Config:
    path, flags = split_config(flags)
    config = parse(Config, command, flags, read_config(path, Config) if path else Config())
    given = {flag.partition("=")[0] for flag in flags}
    if "--epochs" in given and "--steps" not in given:
        config = dataclasses.replace(config, steps=None)  # The file's steps would otherwise outrank the flag.
    if "--model" in given and "--revision" not in given:
        config = dataclasses.replace(config, revision=None)
    return config


def read_config(path: str, kind: type[T]) -> T:
    """Runs a Python file, and returns what its `get_config()` gives."""
    require(Path(path).is_file(), f"--config {path} does not exist.")
    try:
        config = runpy.run_path(path)["get_config"]()
    except KeyError as missing:
        raise UserError(f"{path} does not define {missing}.") from None
    except (TypeError, SyntaxError, UserError) as error:
        raise UserError(f"{path}: {error}") from None
    require(isinstance(config, kind), f"{path}: get_config() must return a {kind.__name__} for this command.")
    return config
