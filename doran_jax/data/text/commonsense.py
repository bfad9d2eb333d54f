"""The files of the commonsense benchmark of LLM-Adapters (Hu et al., 2023)."""

from pathlib import Path
from typing import Any

from doran_jax.errors import UserError
from doran_jax.files import cache_folder, read_json

COMMIT = "816657208af4db747803f87ba40a4c71383fed7a"
UPSTREAM = f"https://raw.githubusercontent.com/AGI-Edgerunners/LLM-Adapters/{COMMIT}"
TRAIN_FILE = "ft-training_set/commonsense_170k.json"
TASKS = {
    "boolq": "BoolQ",
    "piqa": "PIQA",
    "social_i_qa": "SIQA",
    "hellaswag": "HellaSwag",
    "winogrande": "WinoGrande",
    "ARC-Easy": "ARC-e",
    "ARC-Challenge": "ARC-c",
    "openbookqa": "OBQA",
}
"""Folder names, and the headings of the paper's table in its order."""


def files(split: str) -> dict[str, Path]:
    if split == "train":
        return {"commonsense_170k": download(TRAIN_FILE)}
    return {task: download(f"dataset/{task}/test.json") for task in TASKS}


def cached_path(name: str) -> Path:
    return cache_folder("commonsense") / COMMIT / name


def download(name: str) -> Path:
    """Pooch moves a file into the cache only after `fetch_whole` returns."""
    import pooch
    import requests

    def fetch_whole(url: str, scratch: str, owner: Any) -> None:
        pooch.HTTPDownloader(progressbar=True)(url, scratch, owner)
        read_json(scratch)  # A server need not announce a length, but a cut-off list never parses.

    path = cached_path(name)
    try:
        pooch.retrieve(f"{UPSTREAM}/{name}", None, path.name, path.parent, downloader=fetch_whole)
    except (requests.RequestException, UserError) as error:
        raise UserError(
            f"Could not download {UPSTREAM}/{name} ({error}). Try again, or give --data.train a local copy."
        ) from None
    return path
