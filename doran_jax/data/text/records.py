"""The shapes of a text row, read into one."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from doran_jax.data.row_notes import BadRow, RowNotes, require_of_row
from doran_jax.data.tables import Row, is_blank
from doran_jax.data.text import messages
from doran_jax.data.text.columns import SHAPES
from doran_jax.data.text.messages import Message, Turn, as_text

UNANSWERED = "-"
"""Stands for the response of a record that is only a prompt."""


@dataclass(frozen=True, slots=True)
class Record:
    where: str
    shape: str
    response: str
    """For a conversation, the last reply that is taught. For a `text` row, all of it."""
    prompt: str = ""
    input: str = ""
    answer: str = ""
    """The right choice of a multiple-choice row, or a label."""
    history: tuple[Message, ...] = ()
    """The messages before the response, if there is more than the prompt. They include it."""
    untaught: frozenset[int] = frozenset()
    """The replies in `history` that are only context."""
    reply_fields: Message | None = None
    """What the response's message has beside its content: tool calls, or reasoning."""
    tools: tuple[dict[str, Any], ...] = ()
    rejected: Message | None = None
    """Of a preference pair: the reply that the response is preferred to."""

    @property
    def request(self) -> str:
        return f"{self.prompt}\n\n{self.input}" if self.input else self.prompt

    @property
    def messages(self) -> list[Message]:
        history = self.history or [{"role": "user", "content": self.request}]
        return [*history, {"role": "assistant", "content": self.response} | (self.reply_fields or {})]

    @property
    def prompt_key(self) -> int:
        """Equal for rows that give the model the same prompt, within one process."""
        if self.shape == "text":
            return hash(self.response.strip())
        return hash(tuple(message["content"].strip() for message in self.messages[:-1]))

    @property
    def sides(self) -> list["Record"]:
        """A pair as two records, the chosen one first, and any other record as itself."""
        if self.rejected is None:
            return [self]
        chosen = dataclasses.replace(self, rejected=None)
        other = chosen.with_messages([*self.messages[:-1], self.rejected], self.untaught)
        return [chosen, dataclasses.replace(other, history=self.history)]

    def with_messages(self, conversation: Sequence[Message], untaught: frozenset[int] = frozenset()) -> "Record":
        *history, reply = conversation
        fields = {key: value for key, value in reply.items() if key not in ("role", "content")}
        return dataclasses.replace(
            self, response=reply["content"], history=tuple(history), untaught=untaught, reply_fields=fields or None
        )


def parse(row: Row, shape: str, notes: RowNotes | None = None) -> Record:
    """From cells that have our names."""
    if shape == "pair":
        return _parse_pair(row, notes)
    cells = row.cells

    def text(column: str, needed: bool = True) -> str:
        value = as_text(cells.get(column), column)
        if needed and not value.strip():
            raise BadRow(f"{column} is missing or empty.")
        return value

    def turns(column: str, role: str) -> list[Turn]:
        if messages.holds_messages(cells.get(column)):
            return messages.read_turns(cells[column], column)
        return [Turn({"role": role, "content": text(column)})]

    if shape == "text":
        return Record(row.where, shape, text("text"))
    if shape == "messages":
        record, conversation = Record(row.where, shape, ""), messages.read_turns(cells.get("messages"), "messages")
    elif shape == "prompt" and messages.holds_messages(cells.get("prompt")):
        require_of_row(is_blank(cells.get("input")), "input cannot be added to a prompt that is a list of messages.")
        context = [turn._replace(taught=False) for turn in turns("prompt", "user")]
        record, conversation = Record(row.where, "messages", ""), context + turns("completion", "assistant")
    else:
        asks, replies = SHAPES[shape].needed
        extra = text("input", needed=False)
        prompt = text(asks, needed=not extra.strip())
        if not prompt.strip():
            prompt, extra = extra, ""
        answer = text("label").strip() if shape == "label" else _scalar(cells.get("answer"))
        record = Record(row.where, shape, answer if shape == "label" else text(replies), prompt, extra, answer)
        if not any(map(cells.get, ("system", "history", "tools"))):
            return record
        conversation = [Turn(message) for message in record.messages]
    conversation = messages.read_history(cells.get("history")) + conversation
    system = text("system", needed=False)
    if system.strip() and conversation and conversation[0].message != {"role": "system", "content": system}:
        require_of_row(conversation[0].message["role"] != "system", "it has a system column and a system message.")
        conversation.insert(0, Turn({"role": "system", "content": system}))
    record = dataclasses.replace(record, tools=tuple(messages.read_tools(cells.get("tools"))))
    is_one_exchange = record.prompt and len(conversation) == 2 and not record.tools
    return record if is_one_exchange else _with_conversation(record, conversation, notes or RowNotes())


def _parse_pair(row: Row, notes: RowNotes | None) -> Record:
    """Each side is a reply, or a whole conversation that ends with one."""
    chosen, rejected = (_parse_side(row, side, notes) for side in ("chosen", "rejected"))
    require_of_row(chosen.messages[:-1] == rejected.messages[:-1], "chosen and rejected differ before the last reply.")
    require_of_row(chosen.messages != rejected.messages, "chosen and rejected are the same.")
    context = frozenset(index for index, message in enumerate(chosen.history) if message["role"] == "assistant")
    return dataclasses.replace(chosen, untaught=context, rejected=rejected.messages[-1])


def _parse_side(row: Row, side: str, notes: RowNotes | None) -> Record:
    prompt, reply = row.cells.get("prompt", row.cells.get("messages")), row.cells.get(side)
    reply = [reply] if isinstance(reply, dict) else reply
    require_of_row(reply and not is_blank(reply), f"{side} is missing or empty.")
    if messages.holds_messages(reply):
        *context, last = (turn.message for turn in messages.read_turns(reply, side))
        require_of_row(last["role"] == "assistant", f"{side} must end with the assistant's reply.")
        if not (is_blank(prompt) or messages.holds_messages(prompt)):
            prompt = [{"role": "user", "content": as_text(prompt, "prompt")}]
        if any(message["role"] == "user" for message in context):
            asked = [] if is_blank(prompt) else [turn.message for turn in messages.read_turns(prompt, "prompt")]
            said = [message["content"].strip() for message in context]
            is_repeated = all(each["content"].strip() in said for each in asked if each["role"] != "assistant")
            require_of_row(is_repeated, f"{side} is a conversation of its own, which does not have the prompt.")
            prompt = context
        else:
            require_of_row(not context, f"{side} must be one reply, or a whole conversation.")
        reply = [last]
    require_of_row(not is_blank(prompt), "prompt is missing or empty. --data.columns prompt=YOURS names its column.")
    return parse(Row(row.where, row.cells | {"prompt": prompt, "completion": reply}), "prompt", notes)


def _scalar(value: Any) -> str:
    return "" if isinstance(value, list | dict) else as_text(value, "answer")


def _with_conversation(record: Record, turns: list[Turn], notes: RowNotes) -> Record:
    replies = [index for index, turn in enumerate(turns) if index and turn.message["role"] == "assistant"]
    require_of_row(replies, "the conversation has no assistant reply.")
    taught = [index for index in replies if turns[index].taught]
    require_of_row(taught, "every reply is marked as not to be trained on.")
    if taught[-1] < len(turns) - 1:
        notes.add(record.where, "the messages after the last reply that is taught are left out")
    notes.unused_columns |= {f"messages.{key}": None for turn in turns for key in turn.unused_keys}
    conversation = [turn.message for turn in turns[: taught[-1] + 1]]
    messages.add_call_ids(conversation)
    return record.with_messages(conversation, frozenset(replies) - frozenset(taught))
