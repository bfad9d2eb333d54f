"""A conversation, whose replies are streamed and whose cache is kept between turns."""

import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from doran_jax.data.text.messages import Message
from doran_jax.data.text.records import UNANSWERED, Record
from doran_jax.errors import UserError, require
from doran_jax.mesh import ROW_AXES, axis_size, put_rows, shard_rows
from doran_jax.models.decode import PROMPT_MULTIPLE, advance
from doran_jax.models.sampling import Decoding
from doran_jax.tasks.language import LanguageTask
from doran_jax.trees import Tree

log = logging.getLogger(__name__)


class Chat:
    """`reply(text)` yields the answer piece by piece. `messages` is the conversation so far, and may be edited."""

    def __init__(
        self, task: LanguageTask, params: Tree, system: str | None, decoding: Decoding, max_length: int, seed: int
    ) -> None:
        """Call it on the model's mesh."""
        require(decoding.beams == 1, "A chat streams its reply, so it cannot search with beams.")
        max_length = min(max_length, task.pretrained.setting("max_position_embeddings") or max_length)
        require(decoding.max_new_tokens < max_length, f"--max-new-tokens must be below --max-length, {max_length}.")
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.cut = False
        """Whether the last reply reached its token limit before it ended."""
        self._task, self._params, self._decoding = task, params, decoding
        self._max_length, self._seed = max_length, seed
        self._mesh = jax.sharding.get_mesh()
        self._cached: list[int] = []
        self._caches: Any = None

    def reply(self, text: str) -> Iterator[str]:
        require(text.strip(), "The message is empty.")
        question = {"role": "user", "content": text}
        sequence = self._prompt_ids([*self.messages, question])
        answer, start = {"role": "assistant", "content": ""}, len(sequence)
        self.messages += [question, answer]
        self.cut = True
        for step in range(self._decoding.max_new_tokens):
            sequence.append(self._next_token(sequence, step))
            if sequence[-1] in self._task.stop_tokens:
                self.cut = False
                break
            # A token may hold part of a character.
            yield from self._news(answer, self._decode(sequence[start:]).rstrip("\N{REPLACEMENT CHARACTER}"))
        yield from self._news(answer, self._decode(sequence[start : None if self.cut else -1]))
        self._next_token(sequence, 0)  # The next turn needs this token too, and now has nothing left to compile.

    @staticmethod
    def _news(answer: Message, text: str) -> Iterator[str]:
        piece, answer["content"] = text[len(answer["content"]) :], text
        if piece:
            yield piece

    def _decode(self, tokens: list[int]) -> str:
        return self._task.encoder.tokenizer.decode(tokens)

    def _prompt_ids(self, messages: list[Message]) -> list[int]:
        """With room for a reply. The oldest exchanges make way."""
        room = self._max_length - self._decoding.max_new_tokens
        system = [message for message in messages[:1] if message["role"] == "system"]
        for first in (index for index, message in enumerate(messages) if message["role"] == "user"):
            shown = [*system, *messages[first:]]
            record = Record("The message", "prompt", UNANSWERED, messages[-1]["content"])
            record = record.with_messages([*shown, record.messages[-1]]) if len(shown) > 1 else record
            if len(ids := self._task.encoder.prompt_ids([record])[0]) <= room:
                if len(shown) < len(messages):
                    log.warning(f"The first {len(messages) - len(shown)} messages no longer fit in --max-length.")
                return ids
        advice = f"Raise --max-length from {self._max_length}, or lower --max-new-tokens."
        raise UserError(f"The message takes {len(ids)} tokens, and there is room for {room}. {advice}")

    def _next_token(self, sequence: list[int], step: int) -> int:
        """Reads what the cache lacks of `sequence`."""
        model, slots = self._task.model(), self._max_length + PROMPT_MULTIPLE
        shared = len(os.path.commonprefix([self._cached, sequence[:-1]]))  # noqa: RUF071
        known = model.arch.reusable(len(self._cached), shared, len(sequence))
        caches, self._caches, self._cached = self._caches, None, []  # They are donated, so an interrupt loses them.
        size = 1 if len(sequence) - known == 1 else PROMPT_MULTIPLE
        with jax.set_mesh(self._mesh):
            rows = axis_size(*ROW_AXES)
            if not known:
                caches = _empty_caches(model, rows, slots)
            for slot in range(known, len(sequence), size):
                part = np.array(sequence[slot : slot + size], np.int32)
                tokens = put_rows(np.tile(np.pad(part, (0, size - len(part))), (rows, 1)))
                counters = np.array([slot, len(sequence), self._seed % 2**32, step], np.uint32)
                token, caches = advance(model, self._decoding, slots, self._params, caches, tokens, counters)
        self._caches, self._cached = caches, list(sequence)
        return int(token)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty_caches(model: Any, rows: int, slots: int) -> list[Any]:
    return shard_rows(model.empty_caches(rows, slots))
