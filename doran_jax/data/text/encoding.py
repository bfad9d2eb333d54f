"""From records to token ids, and which of them the loss covers."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from doran_jax.config import DataConfig, Template
from doran_jax.data.text.records import Record
from doran_jax.data.text.templates import Exchange, render, render_prompt
from doran_jax.errors import UserError, require

RECORDS_AT_ONCE = 2048
CONTEXT_CHARACTERS = 12


class Example(NamedTuple):
    tokens: np.ndarray
    supervised: np.ndarray
    """By position, so an end token is learned even if it is also the padding token."""
    response_start: int = 0
    """Where the last response begins. What comes before is exactly the evaluation prompt."""


class Encoded(NamedTuple):
    examples: list[Example]
    overlong: bool


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    template: Template
    config: DataConfig
    vocabulary: float = math.inf
    """Rows in the model's table, which may lack a tokenizer's last tokens, such as one added for padding."""

    def encode(self, records: Iterable[Record]) -> Iterator[Encoded]:
        records = iter(records)
        while chunk := list(itertools.islice(records, RECORDS_AT_ONCE)):
            rendered = [render(record, self.template, self.tokenizer) for record in chunk]
            pieces = iter(self._exchange_ids([pair for record in rendered for pairs in record for pair in pairs]))
            for record, sequences in zip(chunk, rendered, strict=True):
                whole = [self._join([next(pieces) for _ in sequence], record) for sequence in sequences]
                fitted = [part for example in whole for part in self._fit(example, record)]
                yield Encoded(fitted, any(len(example.tokens) > self.config.max_length for example in whole))

    def prompt_ids(self, prompts: Sequence[str]) -> list[list[int]]:
        records = [Record("--prompt", "prompt", "", prompt) for prompt in prompts]
        texts = [render_prompt(record, self.template, self.tokenizer) for record in records]
        return [self._known(np.array(self._opened(ids), np.int32), "--prompt").tolist() for ids in self._ids(texts)]

    @functools.cached_property
    def end_token(self) -> int:
        """What closes a response: the chat template's end-of-turn token if it has one, otherwise EOS."""
        if self.template == "chat":
            ((_, reply),) = render(Record("--data.template chat", "prompt", "b", "a"), "chat", self.tokenizer)[-1]
            last = self._ids([reply])[0][-1]
            if last in self.tokenizer.added_tokens_decoder:
                return last
        require(self.tokenizer.eos_token_id is not None, "The model's tokenizer has no eos_token.")
        return self.tokenizer.eos_token_id

    @functools.cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before any text, usually BOS or nothing."""
        marked, bare = self.tokenizer("a").input_ids, self._ids(["a"])[0]
        return marked[: marked.index(bare[0])]

    def _known(self, tokens: np.ndarray, where: str) -> np.ndarray:
        """An id past the table would be clamped silently."""
        if (largest := int(tokens.max(initial=0))) >= self.vocabulary:
            raise UserError(f"{where}: the model has no embedding for the token {self.tokenizer.decode([largest])!r}.")
        return tokens

    def _opened(self, ids: list[int]) -> list[int]:
        """A chat template writes its own BOS, and so do some users."""
        return ids if self.template == "chat" or ids[: len(self._opening)] == self._opening else self._opening + ids

    def _ids(self, texts: list[str]) -> list[list[int]]:
        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _exchange_ids(self, exchanges: list[Exchange]) -> list[tuple[list[int], list[int]]]:
        """Encodes prompts alone, as generation sees them, and responses as they read after their prompt's last words.

        Alone, a response would get the leading space that SentencePiece puts before any text.
        """
        tails = [prompt[-CONTEXT_CHARACTERS:] for prompt, _ in exchanges]
        prompts, contexts = self._ids([prompt for prompt, _ in exchanges]), self._ids(tails)
        joined = self._ids([tail + response for tail, (_, response) in zip(tails, exchanges, strict=True)])
        return [
            (prompt, both[len(context) :] if both[: len(context)] == context else self._ids([response])[0])
            for prompt, context, both, (_, response) in zip(prompts, contexts, joined, exchanges, strict=True)
        ]

    def _join(self, exchanges: list[tuple[list[int], list[int]]], record: Record) -> Example:
        pieces = [ids for exchange in exchanges for ids in exchange]
        if record.shape == "text":
            pieces = [[], [*self._opening, *pieces[1], self.tokenizer.eos_token_id]]
        else:
            pieces[0] = self._opened(pieces[0])
            pieces[-1] = pieces[-1] + [self.end_token] * (pieces[-1][-1:] != [self.end_token])
        tokens = self._known(np.fromiter(itertools.chain.from_iterable(pieces), np.int32), record.where)
        is_response = np.repeat([False, True] * len(exchanges), [len(piece) for piece in pieces])
        return Example(tokens, is_response, len(tokens) - len(pieces[-1]))

    def _fit(self, example: Example, record: Record) -> Iterator[Example]:
        """Plain text continues in further examples. Anything else loses the middle of its prompts."""
        limit, (tokens, supervised, response_start) = self.config.max_length, example
        if record.shape == "text":
            for start in range(0, len(tokens) - 1, limit - 1):
                yield Example(tokens[start : start + limit], np.arange(len(tokens[start : start + limit])) > 0)
            return
        if (excess := len(tokens) - limit) > 0:
            prompt = np.flatnonzero(~supervised)
            require(
                len(prompt) - excess >= 2,
                f"{record.where}: the response alone has {supervised.sum()} tokens, and a response is never cut. "
                f"Raise --data.max-length from {limit}; this row needs {len(tokens)}.",
            )
            dropped = prompt[(len(prompt) - excess) // 2 :][:excess]
            tokens, supervised = np.delete(tokens, dropped), np.delete(supervised, dropped)
            response_start -= excess
        yield Example(tokens, (supervised | self.config.train_on_prompt) & (np.arange(len(tokens)) > 0), response_start)
