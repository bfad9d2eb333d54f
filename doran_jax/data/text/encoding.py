"""From records to token ids, and which of them the loss covers."""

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
from doran_jax.data.text.records import Record
from doran_jax.data.text.templates import render_prompt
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
            drafts = []
            for record in chunk:
                try:
                    drafts.append(self._draft(record, notes))
                except BadRow as error:
                    notes.add_bad(record.where, str(error))
            for draft, pieces in zip(drafts, self.tokens.piece_ids([d.pieces or [""] for d in drafts]), strict=True):
                try:
                    yield self._encoded(draft, pieces, notes)
                except BadRow as error:
                    notes.add_bad(draft.record.where, str(error))
        notes.require_no_bad_rows()

    def prompt_ids(self, prompts: Sequence[str]) -> list[list[int]]:
        """A run on rows that were laid out by hand takes a prompt either way."""
        as_chat = dataclasses.replace(self, template="chat") if self.laid_out else self
        encoders = [self if self.laid_out and self.chat.is_laid_out(prompt) else as_chat for prompt in prompts]
        try:
            return [encoder._prompt_ids(prompt) for encoder, prompt in zip(encoders, prompts, strict=True)]
        except BadRow as error:
            raise UserError(f"--prompt: {error}") from None

    def _prompt_ids(self, prompt: str) -> list[int]:
        text = self._prompt(self._escaped(Record("--prompt", "prompt", "-", prompt)))
        return self._known(self._opened(self.tokens.ids([text])[0])).tolist()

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
