"""An export's tokenizer: the base model's own files, with the chat template that the run was trained in."""

import shutil
from pathlib import Path

from doran_jax.files import read_json, write_json, write_text

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)


def copy_tokenizer(base: Path, folder: Path, chat_template: str | None) -> None:
    """Saving it anew would give files that transformers 4 and llama.cpp read differently, or not at all."""
    for name in TOKENIZER_FILES:
        if (base / name).exists():
            shutil.copyfile(base / name, folder / name)
    if chat_template is None:
        return
    write_text(folder / "chat_template.jinja", chat_template)
    config = folder / "tokenizer_config.json"
    if config.exists() and "chat_template" in read_json(config):  # Some readers look here first.
        write_json(config, read_json(config) | {"chat_template": chat_template})
