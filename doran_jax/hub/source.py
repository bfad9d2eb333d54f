"""Finding a model's files, in a folder or on the hub."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import httpx, tqdm

from doran_jax.errors import UserError, require
from doran_jax.files import read_json
from doran_jax.lazy import import_transformers

TOKENIZER_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
ADAPTER_ADVICE = "Give it as --peft beside its base as --model, or to train it further, as --init-from."


@dataclass(frozen=True)
class Source:
    """A folder, or one commit of a hub model, whose files are downloaded only when asked for."""

    name: str
    commit: str | None

    @classmethod
    def find(cls, name: str, revision: str | None = None, marker: str = "config.json") -> "Source":
        folder = Path(os.path.expanduser(name))
        if folder.exists():
            if marker == "config.json":
                _require_model(name, folder)
            require((folder / marker).is_file(), f"{name} is not a folder with a {marker}.")
            return cls(str(folder.resolve()), None)
        with _hub_errors(name, marker):
            if not huggingface_hub.try_to_load_from_cache(name, marker, revision=revision):
                # One attempt. Without a network, the download itself would retry for half a minute.
                huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, marker, revision=revision))
            return cls(name, Path(huggingface_hub.hf_hub_download(name, marker, revision=revision)).parent.name)

    def folder(self, *patterns: str) -> Path:
        """A local folder that holds the files matching `patterns`."""
        if self.commit is None:
            return Path(self.name)
        with _hub_errors(self.name):
            return Path(
                huggingface_hub.snapshot_download(
                    self.name,
                    revision=self.commit,
                    allow_patterns=list(patterns),
                    ignore_patterns="*/*",
                    tqdm_class=_ShownIfSlow,
                )
            )

    def json(self, name: str) -> dict[str, Any]:
        """The contents of an optional JSON file."""
        path = self.folder(name, "*config.json") / name  # The hub client warns when no pattern matches.
        return read_json(path) if path.exists() else {}

    def tokenizer(self) -> Any:
        folder = self.folder(*TOKENIZER_FILES)
        names = ("tokenizer.json", "tokenizer.model", "vocab.json")
        require(any((folder / name).exists() for name in names), f"{self.name} has no tokenizer.json.")
        try:
            # Where mistral-common is installed, Mistral would get a class with no chat template and another interface.
            return import_transformers().AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, mistral_format=False
            )
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise UserError(f"The tokenizer in {folder} cannot be read: {error}") from None


def _require_model(name: str, folder: Path) -> None:
    """A run and an image adapter also have a config.json."""
    has_weights = any(folder.glob(WEIGHT_FILES[0]))
    is_adapter = (folder / "adapter_config.json").exists() and not has_weights
    require(not is_adapter, f"{name} is a PEFT adapter, not a model. {ADAPTER_ADVICE}")
    is_run = (folder / "config.json").is_file() and {"format", "facts"} <= set(read_json(folder / "config.json"))
    require(not is_run, f"{name} is a run, not a model. Give it as --run, or to train it further, as --init-from.")


class _ShownIfSlow(tqdm):
    """Files that are already cached get no progress bar."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})


@contextlib.contextmanager
def _hub_errors(name: str, marker: str = "such file") -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(f"{name} is neither a folder nor a hub repository that you can read.") from None
    except errors.RemoteEntryNotFoundError:
        advice = f"It may be a PEFT adapter. {ADAPTER_ADVICE}"
        raise UserError(f"{name} on the hub has no {marker}." + f" {advice}" * (marker == "config.json")) from None
    except (OSError, errors.EntryNotFoundError, httpx.HTTPError) as error:
        raise UserError(f"{name} is not a folder, and it could not be downloaded: {error}") from None
