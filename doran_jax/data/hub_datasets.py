"""Datasets on the Hugging Face hub, and folders laid out like them, as the `datasets` library finds them."""

import contextlib
import functools
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from doran_jax.errors import UserError, require
from doran_jax.files import cache_folder, read_json, write_json

HUB_PREFIX = "hf:"

SplitFiles = dict[str, list[str]]


def chosen_split(source: str) -> str:
    """The SPLIT of `hf:NAME:SPLIT`, or nothing."""
    return source.removeprefix(HUB_PREFIX).partition(":")[2] if source.startswith(HUB_PREFIX) else ""


def split_files(source: str) -> SplitFiles:
    """Each split's paths, or addresses at one commit. No data is downloaded."""
    if not source.startswith(HUB_PREFIX):
        return _listed(source)
    chosen = chosen_split(source)
    files = _listed_on_hub(source.removesuffix(f":{chosen}"))
    require(not chosen or chosen in files, f"{source}: there is no split {chosen!r}, only {', '.join(files)}.")
    return {chosen: files[chosen]} if chosen else files


def download(source: str, address: str) -> Path:
    import huggingface_hub

    parts = re.fullmatch(r"hf://datasets/(.+?)@(.+?)/(.+)", address)
    if not parts:
        raise UserError(f"{source} lists {address}, which is not one of its own files.")
    with _library(source):
        return Path(huggingface_hub.hf_hub_download(parts[1], parts[3], repo_type="dataset", revision=parts[2]))


def load_split(source: str, split: str) -> Any:
    """As a `datasets.Dataset`, whose rows are read from the disk on demand."""
    with _library(source) as datasets:
        return datasets.load_dataset(**_arguments(source), split=split)


def _arguments(source: str) -> dict[str, Any]:
    if source.startswith(HUB_PREFIX):
        parts = source.removeprefix(HUB_PREFIX).partition(":")[0].split("/", 2)
        return {"path": "/".join(parts[:2]), "name": parts[2] if parts[2:] else None}
    return {"path": os.path.abspath(source)} if os.path.isdir(source) else {"path": "parquet", "data_files": source}


def _listed(source: str) -> SplitFiles:
    with _library(source) as datasets:
        files = datasets.load_dataset_builder(**_arguments(source)).config.data_files
    require(files, f"{source} cannot be read as a dataset: its files cannot be listed.")
    return {str(split): list(paths) for split, paths in files.items()}


@functools.cache
def _listed_on_hub(source: str) -> SplitFiles:
    """The last listing is kept, so that downloaded files serve without a network, and a missing one is noticed."""
    saved = cache_folder("hub_datasets") / f"{urllib.parse.quote(source, safe='')}.json"
    try:
        files = _listed(source)
    except UserError:
        if saved.exists():
            return read_json(saved)
        raise
    saved.parent.mkdir(parents=True, exist_ok=True)
    write_json(saved, files)
    return files


@contextlib.contextmanager
def _library(source: str) -> Iterator[Any]:
    import datasets  # Slow to import.
    from huggingface_hub.utils import httpx

    datasets.disable_progress_bars()
    try:
        yield datasets
    except (OSError, ValueError, RuntimeError, httpx.HTTPError, datasets.exceptions.DatasetsError) as error:
        advice = f" Name one as {HUB_PREFIX}OWNER/DATASET/SUBSET." * ("Config name is missing" in str(error))
        detail = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        cause = " ".join(str(detail).partition("Example of usage")[0].split())
        raise UserError(f"{source} cannot be read as a dataset: {cause}{advice}") from None
