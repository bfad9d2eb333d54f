"""Lays a record out as text. Training, evaluation and generation all come through here."""

import datetime
import functools
import os
import re
from typing import Any

import jinja2

from doran_jax.config import Template
from doran_jax.data.text.records import Record
from doran_jax.errors import UserError, require

Exchange = tuple[str, str]
"""Text that the model is given, and the text that it should continue with."""

# The prompt format of Stanford Alpaca, on which the commonsense benchmark is defined.
ALPACA = (
    "Below is an instruction that describes a task{paired}. Write a response that appropriately completes the request."
    "\n\n### Instruction:\n{instruction}\n\n{input}### Response:\n"
)
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)


def render_prompt(record: Record, template: Template, tokenizer: Any) -> str:
    if template == "chat":
        return _chat(tokenizer, _history(record), record.where, add_generation_prompt=True)
    require(not record.history, f"{record.where} is a conversation, but this run's template is {template}, not chat.")
    if template == "plain":
        return _request(record)
    return ALPACA.format(
        paired=", paired with an input that provides further context" if record.input else "",
        instruction=record.prompt,
        input=f"### Input:\n{record.input}\n\n" if record.input else "",
    )


def render(record: Record, template: Template, tokenizer: Any) -> list[list[Exchange]]:
    """The sequences that teach a record's responses; the last exchange of the last one is `record.response`.

    There is one sequence, unless the chat template rewrites earlier turns as a conversation grows (Qwen3's does).
    Then each reply is taught after the history that it would really follow.
    """
    if record.shape == "text":
        return [[("", record.response)]]
    if template != "chat":
        return [[(render_prompt(record, template, tokenizer), record.response)]]
    messages = [*_history(record), {"role": "assistant", "content": record.response}]
    sequences: list[list[Exchange]] = []
    so_far = ""
    for turn in range(1, len(messages)):
        if messages[turn]["role"] != "assistant":
            continue
        before = _chat(tokenizer, messages[:turn], record.where, add_generation_prompt=True)
        reply = _reply(tokenizer, messages[: turn + 1], before, record.where)
        if not (sequences and before.startswith(so_far)):
            sequences.append([])
            so_far = ""
        sequences[-1].append((before[len(so_far) :], reply))
        so_far = before + reply
    return sequences


def _reply(tokenizer: Any, messages: list[dict[str, Any]], prompt: str, where: str) -> str:
    """The last message as it continues `prompt`, through its end-of-turn token."""
    content, whole = messages[-1]["content"], _chat(tokenizer, messages, where, add_generation_prompt=False).rstrip()
    if whole.startswith(prompt) and "".join(content.split()) in "".join(whole.split()):
        return whole[len(prompt) :]
    # Once a reply follows, Mistral's template drops the system prompt, and DeepSeek-R1's drops the reasoning and the
    # <think> that its prompt ends in. So the reply is framed as that of a bare exchange is.
    question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": "\0"}
    asked = _chat(tokenizer, [question], where, add_generation_prompt=True)
    answered = _chat(tokenizer, [question, answer], where, add_generation_prompt=False).rstrip()
    shared = len(os.path.commonprefix([asked, answered]))  # noqa: RUF071
    opening, found, closing = answered[shared:].partition(answer["content"])
    require(found, f"{where}: the model's chat template leaves out the assistant's reply.")
    return opening + content.strip().removeprefix(asked[shared:].strip()).lstrip() + closing


def _request(record: Record) -> str:
    return f"{record.prompt}\n\n{record.input}" if record.input else record.prompt


def _history(record: Record) -> list[dict[str, Any]]:
    return list(record.history) or [{"role": "user", "content": _request(record)}]


def _chat(tokenizer: Any, messages: list[dict[str, Any]], where: str, add_generation_prompt: bool) -> str:
    require(
        tokenizer.chat_template, f"{where} needs a chat template, and this model has none. Use its instruct version."
    )
    template = _with_fixed_date(tokenizer.get_chat_template())
    try:
        return tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=add_generation_prompt
        )
    except jinja2.TemplateError as error:
        raise UserError(f"{where}: the model's chat template refuses this conversation: {error}") from None


@functools.cache
def _with_fixed_date(template: str) -> str:
    """Today's would change the data between a run and its resumption. Transformers lets no caller replace the clock."""
    return re.sub(
        r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template
    )
