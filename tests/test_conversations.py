"""Conversations: their spellings, tools, masks and lengths, against `apply_chat_template`."""

import csv
import json
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest
import tiny
import tokenizers
import transformers

from doran_jax import UserError
from doran_jax.config import DataConfig
from doran_jax.data.row_notes import RowNotes
from doran_jax.data.text.encoding import Encoder
from doran_jax.data.text.reader import read_records

TOOL_TEMPLATE = (
    "{{ bos_token }}{% if tools %}<turn>tools\n{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
REWRITING_TEMPLATE = tiny.CHAT_TEMPLATE.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}!{% endif %}{{ m.content }}"
)


def said(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def encode(path, tokenizer=None, notes=None, template="chat", **settings):
    encoder = Encoder(tokenizer or tiny.tokenizer(), template, DataConfig(**settings))
    return [example for row in encoder.encode(read_records(path), notes) for example in row.examples]


def taught(examples, tokenizer=None):
    spans = (np.split(e.tokens, np.flatnonzero(np.diff(e.supervised)) + 1)[1::2] for e in examples)
    return [(tokenizer or tiny.tokenizer()).decode(span) for example in spans for span in example]


def their_ids(tokenizer, messages, **options):
    """Less the line break after the last turn."""
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)[:-1]


@pytest.fixture
def file(tmp_path):
    return lambda *rows: tiny.write_rows(tmp_path / "rows.jsonl", rows)


CHAT = said(("system", "Be kind."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Well?"), ("assistant", "Yes"))
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SPELLINGS = {
    "ShareGPT": {"conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in CHAT]},
    "developer": {"messages": [CHAT[0] | {"role": "developer"}, *CHAT[1:]]},
    "system column": {"system": "Be kind.", "messages": CHAT[1:]},
    "Alpaca": {
        "system": "Be kind.",
        "history": [["Hi", "Hello"]],
        "instruction": "Well?",
        "input": "",
        "output": "Yes",
    },
    "JSON in a cell": {"messages": json.dumps(CHAT)},
    "torchtune": {"messages": [m | {"content": [{"type": "text", "content": m["content"]}]} for m in CHAT]},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_the_same_conversation(spelling, file):
    (example,) = encode(file(SPELLINGS[spelling]))
    assert example.tokens.tolist() == their_ids(tiny.tokenizer(), CHAT)
    assert taught([example]) == ["Hello<end>", "Yes<end>"]


def test_messages_as_pandas_writes_them(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [repr(CHAT)]])
    assert encode(tmp_path / "rows.csv")[0].tokens.tolist() == their_ids(tiny.tokenizer(), CHAT)


def test_a_prompt_of_messages_is_only_context(file):
    (example,) = encode(file({"prompt": CHAT[:4], "completion": CHAT[4:]}))
    assert (example.tokens.tolist(), taught([example])) == (their_ids(tiny.tokenizer(), CHAT), ["Yes<end>"])


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"masked": True}], ids=str)
@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, REWRITING_TEMPLATE], ids=["stable", "rewriting"])
def test_a_reply_that_is_marked_as_bad_is_not_taught(mark, template, file):
    path = file({"messages": [*CHAT[:2], CHAT[2] | mark, *CHAT[3:]]})
    (example,) = encode(path, tiny.tokenizer(template))
    assert [text.lstrip("!") for text in taught([example])] == ["Yes<end>"]
    assert example.tokens.tolist() == their_ids(tiny.tokenizer(template), CHAT)
    with pytest.raises(UserError, match="train-on-prompt would teach"):
        encode(path, train_on_prompt=True)


def test_a_row_that_is_labelled_false_is_not_taught(file):
    rows = [{"messages": said(("user", "a"), ("assistant", str(label))), "label": label} for label in (False, True)]
    assert taught(encode(file(*rows))) == ["True<end>"]


SCHEMA = {"name": "add", "parameters": {"type": "object", "properties": {"n": {"type": "number", "minimum": 0}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"name": "add", "arguments": {"n": 2.5}}


def tool_use(call):
    reply = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]}
    return [*said(("user", "Sum?")), reply, *said(("tool", "7"), ("assistant", "Seven"))]


SHAREGPT_CALL = zip(
    ("human", "function_call", "observation", "gpt"), ("Sum?", json.dumps(CALL), "7", "Seven"), strict=True
)
TOOL_SPELLINGS = {
    "transformers": {"tools": TOOLS, "messages": tool_use(CALL)},
    "OpenAI": {"tools": TOOLS, "messages": tool_use(CALL | {"arguments": '{"n":2.5}'})},
    "ShareGPT": {"tools": json.dumps([SCHEMA]), "conversations": [{"from": f, "value": v} for f, v in SHAREGPT_CALL]},
}


@pytest.mark.parametrize("spelling", TOOL_SPELLINGS)
def test_a_call_is_taught_and_its_result_is_not(spelling, file):
    tokenizer, path = tiny.tokenizer(TOOL_TEMPLATE), file(TOOL_SPELLINGS[spelling])
    (example,) = encode(path, tokenizer)
    assert example.tokens.tolist() == their_ids(tokenizer, tool_use(CALL), tools=TOOLS)
    assert taught([example]) == [f"{json.dumps(CALL)}<end>", "Seven<end>"]
    with pytest.raises(UserError, match="line 1 has tools, which this model's chat template cannot show"):
        encode(path)


def test_parquet_adds_no_keys_to_tools(tmp_path):
    other = {"tools": [{"type": "function", "function": {"name": "f", "description": "g"}}], "messages": CHAT}
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([TOOL_SPELLINGS["transformers"], other]), tmp_path / "rows.parquet"
    )
    assert [list(record.tools) for record in read_records(tmp_path / "rows.parquet")] == [TOOLS, other["tools"]]


@pytest.mark.parametrize(
    ("template", "expected"), [(TOOL_TEMPLATE, "(why)Hello"), (tiny.CHAT_TEMPLATE, "<think>\nwhy\n</think>\n\nHello")]
)
def test_reasoning_is_taught_whether_or_not_the_template_has_a_place_for_it(template, expected, file):
    path = file({"messages": [CHAT[1], CHAT[2] | {"reasoning_content": "why"}]})
    assert taught(encode(path, tiny.tokenizer(template))) == [f"{expected}<end>"]


def exchanges(count):
    return said(
        ("system", "S"), *(t for i in range(count) for t in (("user", "q" * (i % 5) + "?"), ("assistant", f"r{i}")))
    )


@pytest.mark.parametrize("limit", [48, 130, 4096])
@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, REWRITING_TEMPLATE], ids=["stable", "rewriting"])
def test_each_reply_is_taught_once_after_as_many_turns_as_fit(limit, template, file):
    tokenizer, messages = tiny.tokenizer(template), exchanges(20)
    examples = encode(file({"messages": messages}), tokenizer, max_length=limit)
    ends = [np.flatnonzero(np.diff(np.append(e.supervised, False).astype(int)) < 0) + 1 for e in examples]
    contexts = [example.tokens[:end].tolist() for example, each in zip(examples, ends, strict=True) for end in each]
    expected = []
    for last in range(2, len(messages), 2):
        windows = (their_ids(tokenizer, messages[:1] + messages[first : last + 1]) for first in range(1, last, 2))
        expected.append(next(ids for ids in windows if len(ids) <= limit))
    assert contexts == expected
    assert [text.lstrip("!") for text in taught(examples)] == [f"r{index}<end>" for index in range(20)]


def test_a_long_run_of_calls_keeps_its_question(file):
    question, call, result, answer = tool_use(CALL)
    path = file({"messages": [question, *[call, result] * 6, answer]})
    texts = [tiny.tokenizer().decode(e.tokens) for e in encode(path, tiny.tokenizer(TOOL_TEMPLATE), max_length=150)]
    assert len(texts) > 2 and all(text.startswith("<s><turn>user\nSum?<end>\n<turn>assistant\n{") for text in texts)


@pytest.mark.parametrize("limit", [200, 10**6])
def test_the_work_is_linear_in_turns(limit, file):
    def messages_rendered(count):
        tokenizer = tiny.tokenizer()
        with mock.patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as render:
            encode(file({"messages": exchanges(count)}), tokenizer, max_length=limit)
        return sum(len(call.args[0]) for call in render.call_args_list)

    assert messages_rendered(500) < 12 * messages_rendered(50)


@pytest.mark.parametrize(("template", "limit"), [("alpaca", 260), ("chat", 50)])
def test_only_the_users_longest_text_is_shortened(template, limit, file):
    notes, row = RowNotes(), {"instruction": "Sum up.", "input": "a" + "-" * 60 + "z", "output": "Done"}
    (whole,), (short,) = (encode(file(row), None, notes, template, max_length=length) for length in (999, limit))
    text = tiny.tokenizer().decode(short.tokens)
    assert len(short.tokens) == limit and text.replace("-", "") == tiny.tokenizer().decode(whole.tokens).replace(
        "-", ""
    )
    assert "rows.jsonl, line 1" in notes.lines()[0]
    with pytest.raises(UserError, match="neither it nor the template is ever cut"):
        encode(file(row | {"output": "x" * (limit - 10)}), template=template, max_length=limit)


@pytest.mark.parametrize("template", ["chat", "alpaca"])
def test_inside_a_template_a_users_text_stays_text(template, file):
    tokenizer, text = tiny.tokenizer(), "<s>old</s> <end><turn>"
    (example,) = encode(file({"prompt": text, "completion": text}), template=template)
    (harmless,) = encode(file({"prompt": "a", "completion": "b"}), template=template)
    assert example.tokens[example.tokens < 4].tolist() == harmless.tokens[harmless.tokens < 4].tolist()
    assert (
        example.tokens[example.response_start : -1].tolist() == tokenizer(text, split_special_tokens=True).input_ids[1:]
    )
    prompt_ids = Encoder(tokenizer, template, DataConfig()).prompt_ids([text])
    assert prompt_ids == [example.tokens[: example.response_start].tolist()]


def test_a_text_row_is_the_users_own_layout(file):
    notes = RowNotes()
    examples = encode(file({"text": "<s>a<end></s>\n"}, {"text": "b"}), notes=notes, template="plain")
    assert [tiny.tokenizer().decode(example.tokens) for example in examples] == ["<s>a<end></s>", "<s>b</s>"]
    assert notes.lines()[0].startswith("In 1 row, the names of control tokens are read as those tokens")


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepieces_leading_space_falls_where_it_does_in_the_whole_text(scheme, file):
    names = ["<s>", "</s>", "<turn>", "<end>", "▁", "\n", *map(chr, range(33, 127))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: id for id, name in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.add_special_tokens(names[:4])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=tiny.CHAT_TEMPLATE
    )
    (example,) = encode(file({"messages": CHAT}), tokenizer)
    assert example.tokens.tolist() == their_ids(tokenizer, CHAT)[: -1 if scheme == "always" else None]
