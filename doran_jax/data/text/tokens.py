"""Text to token ids, with control tokens where a template wrote them and plain text where a user did."""

import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import tokenizers

ESCAPE = "\ufdd0"
"""A noncharacter. Put inside a control token's name, it hides the token, and is then normalised away."""
MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")
"""Replies write these themselves, and mean the tokens."""
CONTEXT_CHARACTERS = 40


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added_ids = frozenset(added)
        self.control_ids = frozenset(id for id, token in added.items() if token.special)
        names = sorted({added[id].content for id in self.control_ids} - set(MARKUP))
        self.control_pattern = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def escaped(self, value: Any) -> Any:
        """Text, or JSON that holds text, in which no control token will be found."""
        if isinstance(value, str):
            return self.control_pattern.sub(lambda name: name[0][0] + ESCAPE + name[0][1:], value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(inner) for key, inner in value.items()}
        return type(value)(map(self.escaped, value)) if isinstance(value, list | tuple) else value

    @functools.cached_property
    def opening(self) -> list[int]:
        """What the tokenizer puts before any text, usually BOS or nothing."""
        marked, bare = self.tokenizer("a").input_ids, self.ids(["a"])[0]
        return marked[: marked.index(bare[0])]

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        ids = [encoding.ids for encoding in self._backend().encode_batch_fast(texts, add_special_tokens=False)]
        return [self.encode(text).ids if ESCAPE in text else found for text, found in zip(texts, ids, strict=True)]

    def encode(self, text: str) -> tokenizers.Encoding:
        backend = self._unescaping_backend if ESCAPE in text else self._backend()
        return backend.encode(text, add_special_tokens=False)

    def piece_ids(self, sequences: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        """Encodes each piece as it reads after the last words of the one before, and never merges across the two.

        So a prompt's ids are those that generation sees. Alone, a response would get the leading space that
        SentencePiece puts before any text.
        """
        later = [(a[-CONTEXT_CHARACTERS:], b) for pieces in sequences for a, b in itertools.pairwise(pieces)]
        contexts, joined = self.ids([tail for tail, _ in later]), self.ids([tail + piece for tail, piece in later])
        later_ids = (
            both[len(context) :] if both[: len(context)] == context else self.ids([piece])[0]
            for context, both, (_, piece) in zip(contexts, joined, later, strict=True)
        )
        firsts = self.ids([pieces[0] for pieces in sequences])
        return [
            [first, *(next(later_ids) for _ in pieces[1:])] for first, pieces in zip(firsts, sequences, strict=True)
        ]

    def _backend(self) -> tokenizers.Tokenizer:
        """Calling the tokenizer itself may have turned either on."""
        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        return backend

    @functools.cached_property
    def _unescaping_backend(self) -> tokenizers.Tokenizer:
        spec = json.loads(self._backend().to_str())
        unescape = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [unescape, *filter(None, [spec["normalizer"]])]}
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
        return tokenizers.Tokenizer.from_str(json.dumps(spec))
