"""The layouts of a prompt. Training, evaluation, generation and export all come through here."""

import json

from doran_jax.config import Template
from doran_jax.data.text.chat import ChatTemplate, Conversation
from doran_jax.data.text.records import Record
from doran_jax.data.text.tokens import Tokens
from doran_jax.errors import require

# The prompt format of Stanford Alpaca, on which the commonsense benchmark is defined.
ALPACA = (
    "Below is an instruction that describes a task{paired}. Write a response that appropriately completes the request."
    "\n\n### Instruction:\n{instruction}\n\n{input}### Response:\n"
)
JINJA = """\
{%- set state = namespace(system="", text="") -%}
{%- for message in messages -%}
    {%- if message.role == "system" -%}
        {%- set state.system = message.content + "\\n\\n" -%}
    {%- elif message.role == "assistant" -%}
        {%- set state.text = state.text + message.content + eos_token -%}
    {%- else -%}
        {%- set request = state.system + message.content -%}
        {%- set state.system = "" -%}
        {%- set state.text = state.text + (WITH_INPUT if message.input else WITHOUT_INPUT) -%}
    {%- endif -%}
{%- endfor -%}
{%- if not state.text.startswith(OPENING) -%}
    {{- OPENING + ("" if state.text.startswith(" ") else SPACE) -}}
{%- endif -%}
{{- state.text -}}
"""


def render_prompt(record: Record, template: Template, chat: ChatTemplate) -> str:
    if template == "chat":
        conversation = Conversation(record, chat)
        return conversation.exchange(0, len(conversation.replies) - 1)[0]
    require(
        not record.history,
        f"{record.where} has a system message, tools or earlier turns, which the {template} template cannot show. "
        "They need --data.template chat.",
    )
    if template == "plain":
        return record.request
    return ALPACA.format(
        paired=", paired with an input that provides further context" if record.input else "",
        instruction=record.prompt,
        input=f"### Input:\n{record.input}\n\n" if record.input else "",
    )


def as_chat_template(template: Template, tokens: Tokens) -> str:
    """Jinja for `alpaca` or `plain`, under which a user's message gets the token ids that it has as our prompt."""

    def expression(extra: str) -> str:
        literal = json.dumps(
            render_prompt(Record("", "prompt", "", "\1", extra), template, ChatTemplate(tokens.tokenizer))
        )
        return literal.replace("\\u0001", '" + request + "').replace("\\u0002", '" + message.input + "')

    opening = "".join(tokens.tokenizer.convert_ids_to_tokens(tokens.opening))
    # SentencePiece puts a space before a text, but some versions put none after a BOS that is written out.
    needs_space = tokens.ids([f"{opening}a"]) != [tokens.opening + tokens.ids(["a"])[0]]
    parts = {
        "WITHOUT_INPUT": expression(""),
        "WITH_INPUT": expression("\2"),
        "OPENING": json.dumps(opening, ensure_ascii=False),
        "SPACE": json.dumps(" " * needs_space),
    }
    jinja = JINJA
    for name, part in parts.items():
        jinja = jinja.replace(name, part)
    return jinja
