"""`doran generate` and `doran chat`: answers from a language model."""

import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from doran_jax.cli.flags import Switch, parse
from doran_jax.cli.use import ReadsData, Subject
from doran_jax.errors import UserError, require

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Answers(Subject):
    system: str | None = None
    """Put this system message before each conversation."""
    base: Switch = False
    """Answer without the adapter, in the same template, for comparison."""
    max_new_tokens: int = 128
    """An answer is cut after this many tokens."""
    temperature: float = 0.0
    """Above 0, tokens are sampled. At 0, the likeliest is taken."""
    top_k: int | None = None
    """Sample from only this many of the likeliest tokens."""
    top_p: float = 1.0
    """Sample from only the likeliest tokens whose probabilities add up to this."""
    seed: int = 0
    """The same seed gives the same samples."""

    def open(self) -> Any:
        run = super().open()
        return run.without_adapter() if self.base else run

    def settings(self, *more: str) -> dict[str, Any]:
        names = ("system", "max_new_tokens", "temperature", "top_k", "top_p", "seed", *more)
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, kw_only=True)
class Generate(Answers, ReadsData):
    """Answer prompts, laid out in the run's own template. Decoding is greedy unless a flag says otherwise."""

    prompt: tyro.conf.UseAppendAction[list[str]] = dataclasses.field(default_factory=list)
    """Answer this text. Repeat the flag for several."""
    prompts: Path | None = None
    """Answer each line of this text file, or each row of this table, with or without its answers."""
    max_length: tyro.conf.Suppress[int | None] = None
    beams: int = 1
    """Above 1, search with this many beams."""
    batch_size: int = 32
    """At most this many prompts are answered at once."""
    json: bool = False
    """Print one JSON object for each prompt."""


def generate(flags: list[str]) -> None:
    options = parse(Generate, "generate", flags)
    require(options.prompt or options.prompts, "Give --prompt or --prompts.")
    from doran_jax.data.text.prompts import read_prompts

    run = options.open()
    listed = read_prompts(options.prompts, run.task.config.data) if options.prompts else []
    answers = run.generate([*options.prompt, *listed], **options.settings("beams", "batch_size"))
    asked = [*options.prompt, *(list(record.history) or record.request for record in listed)]
    for number, (prompt, answer) in enumerate(zip(asked, answers, strict=True), start=1):
        row = {"prompt": prompt, "completion": answer} | ({"cut": True} if answer.cut else {})
        log.info(json.dumps(row, ensure_ascii=False) if options.json else answer)
        if answer.cut and not options.json:
            log.warning(f"Answer {number} was cut at --max-new-tokens {options.max_new_tokens}.")


@dataclass(frozen=True, kw_only=True)
class Chat(Answers):
    """Talk to a model, one line a message. Ctrl-C stops a reply, /new starts afresh, and Ctrl-D ends the chat."""

    max_new_tokens: int = 512
    """A reply is cut after this many tokens."""
    max_length: int = 2048
    """The model sees at most this many tokens, its reply included. The oldest messages make way."""


def chat(flags: list[str]) -> None:
    options = parse(Chat, "chat", flags)
    require(not (options.cluster.detect or options.cluster.coordinator), "A chat runs on one host.")
    conversation = options.open().chat(**options.settings("max_length"))
    opening = list(conversation.messages)
    for line in _lines():
        if line.strip() == "/new":
            conversation.messages = list(opening)
            continue
        try:
            for piece in conversation.reply(line):
                print(piece, end="", flush=True)
        except (UserError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            log.warning(error)
            continue
        print(flush=True)
        if conversation.cut:
            log.warning(f"The reply was cut at --max-new-tokens {options.max_new_tokens}.")


def _lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Gives `input` its editing keys.
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line
