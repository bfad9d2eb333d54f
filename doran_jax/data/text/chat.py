"""Lays conversations out in a model's own chat template, which needs no generation markers."""

import datetime
import functools
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any

import jinja2

from doran_jax.data.row_notes import BadRow
from doran_jax.data.text.messages import REASONING_KEYS, Message
from doran_jax.data.text.records import Record
from doran_jax.errors import require

TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
REPLIES_AT_ONCE = 8
OWN_TEMPLATE = "Use another model, or save a template that can as chat_template.jinja in a copy of this one's folder."

Tools = Sequence[dict[str, Any]]

# A made-up conversation, to learn what a template writes and what it leaves out.
QUESTION: Message = {"role": "user", "content": "probe_question"}
REPLY: Message = {"role": "assistant", "content": "probe_reply"}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "x", "parameters": PARAMETERS}}]
CALL = {"type": "function", "id": "call00001", "function": {"name": "probe_call", "arguments": {"x": "x"}}}
TOOL_USE: list[Message] = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "probe_result", "tool_call_id": "call00001", "name": "f"},
]
PROBES: dict[str, tuple[str, list[Message], Tools]] = {
    "tools": ("probe_tool", [QUESTION], TOOLS),
    "tool calls": ("probe_call", TOOL_USE[:2], TOOLS),
    "tool results": ("probe_result", TOOL_USE, TOOLS),
    "a system message": ("probe_system", [{"role": "system", "content": "probe_system"}, QUESTION], ()),
    "reasoning": ("probe_reasoning", [QUESTION, REPLY | dict.fromkeys(REASONING_KEYS, "probe_reasoning")], ()),
}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def render(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """Through the last message if that is a reply, and otherwise up to where a reply would begin."""
        is_reply = messages[-1]["role"] == "assistant"
        text = self._apply(messages, tools, add_generation_prompt=not is_reply)
        return text.rstrip() if is_reply else text

    def exchange(self, messages: Sequence[Message], tools: Tools = ()) -> tuple[str, str]:
        """The prompt for the last message, and that message as it continues it, through its end-of-turn token."""
        reply = messages[-1]
        prompt = self._apply(messages[:-1], tools, add_generation_prompt=True)
        whole = self.render(messages, tools)
        if whole.startswith(prompt) and ("tool_calls" in reply or contains(whole, reply["content"])):
            return prompt, whole[len(prompt) :]
        # Once a reply follows, Mistral's template drops the system prompt, and DeepSeek-R1's drops the reasoning and
        # the <think> that its prompt ends in. So the reply is framed as that of a bare exchange is.
        stand_in = reply | {"content": "\0"} if reply["content"].strip() else reply
        asked, answered = self.render([QUESTION]), self.render([QUESTION, stand_in])
        shared = len(os.path.commonprefix([asked, answered]))  # noqa: RUF071
        opening, found, closing = answered[shared:].partition("\0")
        if not found and "tool_calls" not in reply:
            raise BadRow("the model's chat template leaves out the assistant's reply.")
        content = reply["content"].strip().removeprefix(asked[shared:].strip()).lstrip() if found else ""
        return prompt, opening + content + closing

    @functools.cached_property
    def shown(self) -> dict[str, str]:
        """For each thing that the template can show, a sample."""
        samples = {}
        for feature, (marker, messages, tools) in PROBES.items():
            try:
                sample = self.render(messages, tools)
            except BadRow:
                continue
            if marker in sample:
                samples[feature] = sample
        return samples

    def is_laid_out(self, text: str) -> bool:
        return bool(self._handover.strip()) and contains(text, self._handover)

    @functools.cached_property
    def _handover(self) -> str:
        """What the template writes between a question and its reply."""
        samples = [self.render([QUESTION]), self.render([QUESTION, REPLY])]
        return os.path.commonprefix([sample.partition(QUESTION["content"])[2] for sample in samples])  # noqa: RUF071

    def _apply(self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool) -> str:
        listed = list(tools) or None
        template = _with_fixed_date(self.tokenizer.get_chat_template(tools=listed))
        try:
            return self.tokenizer.apply_chat_template(
                messages, listed, chat_template=template, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise BadRow(f"the model's chat template refuses this conversation: {error}") from None


class Conversation:
    """A step is a reply with the messages that lead to it. A window is a run of steps, with what it needs before it."""

    def __init__(self, record: Record, template: ChatTemplate) -> None:
        where = record.where
        advice = "Use its instruct version, or leave columns out, as in --data.columns system= history=."
        require(template.tokenizer.chat_template, f"{where} needs a chat template, and this model has none. {advice}")
        self.template, self.tools, self.messages = template, record.tools, record.messages
        roles = [message["role"] for message in self.messages]
        needs = {
            "tools": self.tools,
            "tool calls": any("tool_calls" in message for message in self.messages),
            "tool results": "tool" in roles,
            "a system message": roles[0] == "system",
        }
        for feature, is_needed in needs.items():
            is_shown = not is_needed or feature in template.shown
            require(is_shown, f"{where} has {feature}, which this model's chat template cannot show. {OWN_TEMPLATE}")
        if any("reasoning" in message for message in self.messages) and "reasoning" not in template.shown:
            self.messages = list(map(_with_reasoning_in_content, self.messages))
        self.replies = [index for index, role in enumerate(roles) if index and role == "assistant"]
        self.taught = [index not in record.untaught for index in self.replies]
        self._system = list(itertools.takewhile(lambda message: message["role"] == "system", self.messages))
        self._last_question = list(itertools.accumulate((i if r == "user" else 0 for i, r in enumerate(roles)), max))

    def window(self, start: int, step: int) -> list[Message]:
        """One that opens in the middle of an answer, as at a tool's result, keeps its question and the call."""
        end = self.replies[step] + 1
        if start == 0:
            return self.messages[:end]
        previous = self.replies[start - 1]
        if self.messages[previous + 1]["role"] in ("user", "system"):
            return self._system + self.messages[previous + 1 : end]
        return [*self._system, self.messages[self._last_question[previous]], *self.messages[previous:end]]

    def exchange(self, start: int, step: int) -> tuple[str, str]:
        return self.template.exchange(self.window(start, step), self.tools)

    def pieces(self) -> list[str] | None:
        """The whole text, as prompts and replies in turn. None if the template rewrites earlier turns, as Qwen3's does.

        Each reply is rendered after a few earlier ones, not all, so that the work is linear.
        """
        steps, pieces = len(self.replies), []
        for first in range(0, steps, REPLIES_AT_ONCE):
            start, so_far = max(first - 1, 0), ""
            for step in range(start, min(first + REPLIES_AT_ONCE, steps)):
                prompt, reply = self.exchange(start, step)
                if not prompt.startswith(so_far):
                    return None
                if step >= first:
                    pieces += [prompt[len(so_far) :], reply]
                so_far = prompt + reply
        is_exact = steps <= REPLIES_AT_ONCE or "".join(pieces) == "".join(self.exchange(0, steps - 1))
        return pieces if is_exact else None


def contains(text: str, part: str) -> bool:
    """Whatever the white space."""
    return part in text or "".join(part.split()) in "".join(text.split())


def _with_reasoning_in_content(message: Message) -> Message:
    if "reasoning" not in message:
        return message
    content = f"<think>\n{message['reasoning'].strip()}\n</think>\n\n{message['content']}"
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": content}


@functools.cache
def _with_fixed_date(template: str) -> str:
    """Today's would change the data between a run and its resumption. Transformers lets no caller replace the clock."""
    return re.sub(
        r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template
    )
