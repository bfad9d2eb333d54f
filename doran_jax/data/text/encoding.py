"""From records to token ids, and which of them the loss covers."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from doran_jax.config import DataConfig, Template
from doran_jax.data.row_notes import BadRow, RowNotes, require_of_row
from doran_jax.data.text import shortening, windows
from doran_jax.data.text.chat import QUESTION, REPLY, ChatTemplate, Conversation, contains
from doran_jax.data.text.example import Example
from doran_jax.data.text.records import UNANSWERED, Record
from doran_jax.data.text.templates import as_chat_template, render_prompt
from doran_jax.data.text.tokens import Tokens
from doran_jax.errors import UserError, require

RECORDS_AT_ONCE = 2048

Pieces = list[list[int]]
"""The ids of prompts and of their replies, in turn."""


class Encoded(NamedTuple):
    examples: list[Example]
    overlong: bool
    record: Record
    response_masks: list[np.ndarray]
    """What each example's loss would cover without `train_on_prompt`."""


class _Draft(NamedTuple):
    record: Record
    escaped: Record
    conversation: Conversation | None
    pieces: list[str] | None
    """None where each reply must be laid out on its own."""


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    template: Template
    config: DataConfig
    vocabulary: float = math.inf
    """Rows in the model's table, which may lack a tokenizer's last tokens, such as one added for padding."""
    laid_out: bool = False
    """The rows are `plain`, and their author has laid them out in the model's chat template."""

    @functools.cached_property
    def tokens(self) -> Tokens:
        return Tokens(self.tokenizer)

    @functools.cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @property
    def uses_chat_template(self) -> bool:
        return self.template == "chat" or self.laid_out

    @functools.cached_property
    def end_token(self) -> int:
        """What closes a response: the chat template's end-of-turn token if it has one, otherwise EOS."""
        if self.uses_chat_template:
            _, reply = Conversation(Record("--data.template chat", "prompt", "b", "a"), self.chat).exchange(0, 0)
            if (last := self.tokens.ids([reply])[0][-1]) in self.tokens.added_ids:
                return last
        require(self.tokenizer.eos_token_id is not None, "The model's tokenizer has no eos_token.")
        return self.tokenizer.eos_token_id

    @functools.cached_property
    def template_tokens(self) -> list[int]:
        """The added tokens that the template writes, with the end token."""
        written = {self.end_token, *([] if self.template == "chat" else self.tokens.opening)}
        if self.uses_chat_template:
            samples = [self.chat.render([QUESTION, REPLY, QUESTION]), *self.chat.shown.values()]
            written |= self.tokens.added_ids.intersection(itertools.chain(*self.tokens.ids(samples)))
        return sorted(token for token in written if token < self.vocabulary)

    def encode(self, records: Iterable[Record], notes: RowNotes | None = None) -> Iterator[Encoded]:
        """Bad rows are left out. Unless `notes` skips them, they are all reported at the end."""
        notes = notes or RowNotes()
        records = iter(records)
        while chunk := list(itertools.islice(records, RECORDS_AT_ONCE)):
            drafted = []
            for record in chunk:
                try:
                    drafted.append((record, [self._draft(side, notes) for side in record.sides]))
                except BadRow as error:
                    notes.add_bad(record.where, str(error))
            ids = iter(self.tokens.piece_ids([draft.pieces or [""] for _, drafts in drafted for draft in drafts]))
            for record, drafts in drafted:
                sides = [(draft, next(ids)) for draft in drafts]
                try:
                    encoded = [self._encoded(draft, pieces, notes) for draft, pieces in sides]
                    yield _as_pair(record, encoded) if record.rejected else encoded[0]
                except BadRow as error:
                    notes.add_bad(record.where, str(error))
        notes.require_no_bad_rows()

    def prompt_ids(self, prompts: Sequence[str | Record]) -> list[list[int]]:
        """Of each text, or of what comes before each record's response."""
        ids = []
        for prompt in prompts:
            record = Record("--prompt", "prompt", UNANSWERED, prompt) if isinstance(prompt, str) else prompt
            encoder = self._for_prompt(record)
            try:
                text = encoder._prompt(encoder._escaped(record))
                ids.append(encoder._known(encoder._opened(self.tokens.ids([text])[0])).tolist())
            except BadRow as error:
                raise UserError(f"{record.where}: {error}") from None
        return ids

    def _for_prompt(self, record: Record) -> "Encoder":
        """A run on rows that were laid out by hand takes a prompt either way."""
        if self.laid_out:
            return self if not record.history and self.chat.is_laid_out(record.request) else self._for_conversations
        return self._for_conversations if record.history else self

    @functools.cached_property
    def _for_conversations(self) -> "Encoder":
        """With the chat template that an export has."""
        if self.uses_chat_template:
            return self if self.template == "chat" else dataclasses.replace(self, template="chat")
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = as_chat_template(self.template, self.tokens)
        return dataclasses.replace(self, template="chat", tokenizer=tokenizer)

    def _prompt(self, record: Record) -> str:
        return render_prompt(record, self.template, self.chat)

    def _escaped(self, record: Record) -> Record:
        """Inside a template, a user's text stays text. Without one, the layout is the user's own."""
        if self.template == "plain" or record.shape == "text":
            return record
        fields = ("response", "prompt", "input", "history", "reply_fields", "tools")
        return dataclasses.replace(record, **{name: self.tokens.escaped(getattr(record, name)) for name in fields})

    def _draft(self, record: Record, notes: RowNotes) -> _Draft:
        escaped = record
        texts = str([record.messages, record.tools]) if record.history else f"{record.request}\n{record.response}"
        if self.tokens.control_pattern.search(texts):
            escaped = self._escaped(record)
            reading = "are read as those tokens" if escaped is record else "stay plain text"
            notes.add(record.where, f"the names of control tokens {reading}")
        if record.shape == "text":
            return _Draft(record, escaped, None, [self._without_space_after_end(record.response)])
        if self.template != "chat":
            return _Draft(
                record, escaped, None, [self._prompt(escaped), self._without_space_after_end(escaped.response)]
            )
        require_of_row(
            not (record.untaught and self.config.train_on_prompt),
            "--data.train-on-prompt would teach a reply that is marked as not to be trained on.",
        )
        conversation = Conversation(escaped, self.chat)
        for message in conversation.messages:
            text = message["content"].strip() if "tool_calls" in message else ""
            if text and not contains(self.chat.exchange([QUESTION, message], escaped.tools)[1], text):
                notes.add(record.where, "the chat template leaves out the text that comes with a tool call")
        return _Draft(record, escaped, conversation, conversation.pieces())

    def _without_space_after_end(self, text: str) -> str:
        return text.rstrip() if text.rstrip().endswith(self._end_text) else text

    @functools.cached_property
    def _end_text(self) -> str:
        return self.tokenizer.convert_ids_to_tokens(self.end_token)

    def _encoded(self, draft: _Draft, pieces: Pieces, notes: RowNotes) -> Encoded:
        record, conversation, limit = draft.record, draft.conversation, self.config.max_length
        if record.shape == "text":
            return self._split_text(record, pieces[0], notes)
        if draft.pieces:
            whole = self._join(pieces, conversation.taught if conversation else [True])
            if len(whole.tokens) <= limit:
                return self._finished([whole], False, record)
        if conversation is None or len(conversation.replies) == 1:
            return self._finished([self._shortened(whole, draft.escaped, notes)], True, record)
        return self._split_at_turns(draft, conversation, pieces, notes)

    def _known(self, ids: Iterable[int]) -> np.ndarray:
        """An id past the table would be clamped silently."""
        tokens = np.fromiter(ids, np.int32)
        if (largest := int(tokens.max(initial=0))) >= self.vocabulary:
            raise BadRow(f"the model has no embedding for the token {self.tokenizer.decode([largest])!r}.")
        return tokens

    def _opened(self, ids: list[int]) -> list[int]:
        """A chat template writes its own BOS, and so do some users."""
        opening = self.tokens.opening
        return ids if self.template == "chat" or ids[: len(opening)] == opening else opening + ids

    def _join(self, pieces: Pieces, taught: Sequence[bool]) -> Example:
        first, *middle, last = pieces
        endings = self.tokens.control_ids if self.template == "chat" else ()  # A tool call may have its own.
        has_ended = bool(last) and (last[-1] == self.end_token or last[-1] in endings)
        pieces = [self._opened(first), *middle, last if has_ended else [*last, self.end_token]]
        tokens = self._known(itertools.chain(*pieces))
        supervised = np.repeat([flag for reply in taught for flag in (False, reply)], list(map(len, pieces)))
        return Example(tokens, supervised, len(tokens) - len(pieces[-1]))

    def _finished(self, examples: list[Example], overlong: bool, record: Record) -> Encoded:
        masks = [example.supervised for example in examples]
        if self.config.train_on_prompt:
            examples = [example._replace(supervised=np.arange(len(example.tokens)) > 0) for example in examples]
        return Encoded(examples, overlong, record, masks)

    def _split_text(self, record: Record, ids: list[int], notes: RowNotes) -> Encoded:
        """Plain text continues in further examples."""
        opening, end, limit = self.tokens.opening, self.tokenizer.eos_token_id, self.config.max_length
        tokens = self._known([*opening * (ids[: len(opening)] != opening), *ids, *[end] * (ids[-1:] != [end])])
        parts = [tokens[start : start + limit] for start in range(0, len(tokens) - 1, limit - 1)]
        require_of_row(parts, "the text is a single token.")
        if len(parts) > 1:
            notes.add(record.where, f"the text is split into examples of --data.max-length {limit}")
        return self._finished([Example(part, np.arange(len(part)) > 0) for part in parts], len(parts) > 1, record)

    def _shortened(self, example: Example, record: Record, notes: RowNotes) -> Example:
        tokens, supervised, response_start = example
        limit, spans = self.config.max_length, shortening.user_spans(record, self._prompt, self.tokens)
        dropped = shortening.dropped_tokens(spans, response_start, len(tokens) - limit)
        if dropped is None:
            raise BadRow(
                f"the response alone has {supervised.sum()} tokens, and neither it nor the template is ever cut. "
                f"Raise --data.max-length from {limit}; this row needs {len(tokens)}."
            )
        notes.add(record.where, f"the middle of the prompt is cut to fit --data.max-length {limit}")
        return Example(np.delete(tokens, dropped), np.delete(supervised, dropped), response_start - len(dropped))

    def _split_at_turns(self, draft: _Draft, conversation: Conversation, pieces: Pieces, notes: RowNotes) -> Encoded:
        def rendered(start: int, step: int) -> Example:
            return self._join(self.tokens.piece_ids([conversation.exchange(start, step)])[0], [True])

        def first_prompt(start: int) -> np.ndarray:
            return self._known(self.tokens.ids([conversation.exchange(start, start)[0]])[0])

        window: windows.Window = rendered
        if draft.pieces:
            window = windows.cut_from(self._join(pieces, conversation.taught), list(map(len, pieces)), first_prompt)
        limit, overlong = self.config.max_length, False

        def fitted() -> Iterator[Example]:
            nonlocal overlong
            for start, step, example in windows.fullest_windows(window, conversation.taught, limit):
                overlong |= start > 0 or len(example.tokens) > limit
                if start:
                    notes.add(draft.record.where, f"the conversation is split at turns for --data.max-length {limit}")
                if len(example.tokens) > limit:
                    yield self._shortened(example, draft.escaped.with_messages(conversation.window(step, step)), notes)
                else:
                    yield example

        examples = list(windows.merged(fitted()))
        return self._finished(examples, overlong, draft.record)


def _as_pair(record: Record, sides: list[Encoded]) -> Encoded:
    """Both replies get the shorter prompt, so that if one of them needs it cut, they are still compared fairly."""
    examples = [side.examples[-1] for side in sides]
    prompt = min((example.tokens[: example.response_start] for example in examples), key=len)
    joined = [np.concatenate([prompt, example.tokens[example.response_start :]]) for example in examples]
    pair = [Example(tokens, np.arange(len(tokens)) >= len(prompt), len(prompt)) for tokens in joined]
    return Encoded(pair, any(side.overlong for side in sides), record, [example.supervised for example in pair])
