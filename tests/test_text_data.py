"""Reading rows, and turning them into tokens."""

import csv
import json
from unittest import mock

import pyarrow.parquet
import pytest
import sentencepiece
import tiny
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from doran_jax import UserError
from doran_jax.config import DataConfig
from doran_jax.data import json_rows
from doran_jax.data.tables import Row
from doran_jax.data.text.bookings import bookings
from doran_jax.data.text.encoding import Encoder
from doran_jax.data.text.reader import read_records
from doran_jax.data.text.records import Record, parse
from doran_jax.hub.source import Source

PAIRS = [("Code?", "007"), ('Say "a, b;\nc"', "NA"), ("真か", "true")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
CSV = 'prompt|completion\nCode?|007\n"Say ""a, b;\nc"""|NA\n真か|true\n'
SAVED = {
    "rows.jsonl": LINES,
    "lines.json": f"\ufeff{LINES}\n\n".replace("\n", "\r\n"),
    "blank rows.jsonl": f'{{}}\n{LINES}\n{{"prompt": " ", "completion": null}}',
    "list.json": json.dumps(ROWS, indent=2),
    "plain.csv": CSV.replace("|", ","),
    "excel export.CSV": "\ufeff" + CSV.replace("|", ";").replace("\n", "\r\n") + ";\r\n",
    "typed.csv": CSV.replace("|", ", "),
    "tabs.tsv": "My data\n\n" + CSV.replace("prompt|completion", " Prompt |COMPLETION").replace("|", "\t"),
    "extra.csv": CSV.replace("prompt|", "prompt|notes|")
    .replace("?|", "?||")
    .replace('"|', '"||')
    .replace("か|", "か|x|")
    .replace("|", ","),
}


def pairs_in(path, columns=None):
    return [(record.prompt, record.response) for record in read_records(path, columns)]


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert pairs_in(tmp_path / name) == PAIRS


def test_parquet_and_mapped_columns(tmp_path):
    table = pyarrow.Table.from_pylist([{"Q": q, "A": a, "instruction": "", "output": ""} for q, a in PAIRS])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert pairs_in(tmp_path / "rows.parquet", {"prompt": "q", "completion": "A"}) == PAIRS


def test_json_numbers_stay_as_typed(tmp_path):
    (tmp_path / "rows.json").write_text('{"prompt": "Price?", "completion": 1.50}')
    assert pairs_in(tmp_path / "rows.json") == [("Price?", "1.50")]


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).filter(str.strip)


@given(pairs=st.lists(st.tuples(cells, cells), min_size=1, max_size=4), delimiter=st.sampled_from(",;\t"))
def test_any_text_survives_a_csv_file(tmp_path_factory, pairs, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "completion"), *pairs])
    assert pairs_in(path) == pairs


@given(
    pairs=st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    piece=st.integers(1, 60),
    indent=st.sampled_from([None, 2]),
    listed=st.booleans(),
)
def test_json_reads_alike_wherever_its_pieces_end(tmp_path_factory, pairs, piece, indent, listed):
    rows = [{"prompt": p, "extra": [-1.5e-7, None, True, {}], "completion": c} for p, c in pairs]
    text = json.dumps(rows, indent=indent) if listed else "\n".join(json.dumps(row, indent=indent) for row in rows)
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(text)
    places = [record.where for record in read_records(path)]
    with mock.patch.object(json_rows, "PIECE_CHARACTERS", piece):
        assert pairs_in(path) == pairs and [record.where for record in read_records(path)] == places


def test_a_row_past_the_limit_is_refused_before_it_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MOST_ROW_CHARACTERS", 1000)
    tiny.write_rows(tmp_path / "a.jsonl", [{"text": "a" * size} for size in (900, 900, 5000)])
    with pytest.raises(UserError, match="line 3: a row is limited to 1,000 characters"):
        list(read_records(tmp_path / "a.jsonl"))


def test_a_token_that_the_model_lacks_is_refused_only_where_it_is_used():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<pad>"])
    encoder = Encoder(tokenizer, "plain", DataConfig(), vocabulary=len(tokenizer) - 1)
    assert len(encoder.prompt_ids(["pad"])[0]) == 4
    with pytest.raises(UserError, match="row 7: the model has no embedding for the token '<pad>'"):
        list(encoder.encode([parse(Row("row 7", {"text": "a<pad>"}), "text")]))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", b"", "has no rows"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("a.json", b'[{"text": "a"},', "cut short"),
        ("a.json", b"[" * 100_000, "too deeply"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "a", "b": ' + b"[" * 64 + b"]" * 64 + b"}", "line 2 nests"),
        ("a.jsonl", b'{"prompt": "a", "completion": "b"}\n\n{"prompt": "a"}', "line 3: completion is missing"),
        ("a.jsonl", b'{"prompt": "a", "completion": ["b"]}', "must be text, not a list"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.jsonl", b'{"question": "a"}', r"has the columns \['question'\]"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant reply"),
        ("a.jsonl", b'{"messages": [{"role": "user", "text": "a"}]}', "message 1: content is missing"),
        ("a.csv", b"q,a\n1,2", "--data.columns"),
        ("a.csv", b"prompt,completion\na,b\nwell, then,c", "line 3: 3 cells under 2 headings"),
        ("a.csv", b'prompt,completion\na,"b\nc,d', "line 2: unexpected end of data"),
        ("a.csv", "prompt,completion\ncafé,b".encode("cp1252"), "not UTF-8"),
        ("a.parquet", b"nonsense", "not a readable Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        pairs_in(tmp_path / name)


TEMPLATES = {"messages": "chat", "instruction": "alpaca", "prompt": "plain", "text": "plain"}


def marked(shape, cells, tokenizer=None, **settings):
    """Each example as text, with the supervised parts in brackets."""
    encoder = Encoder(tokenizer or tiny.tokenizer(), settings.get("template", TEMPLATES[shape]), DataConfig(**settings))
    (encoded,) = encoder.encode([parse(Row("row 1", cells), shape)])
    texts = []
    for tokens, supervised, _ in encoded.examples:
        pieces = zip(map(encoder.tokenizer.decode, tokens.tolist()), supervised, strict=True)
        texts.append("".join(f"[{piece}]" if loss else piece for piece, loss in pieces).replace("][", ""))
    return texts


def test_the_loss_covers_the_response_and_its_end():
    row = {"prompt": "Hi ", "completion": "there"}
    assert marked("prompt", row) == ["<s>Hi [there</s>]"]
    assert marked("prompt", row, train_on_prompt=True) == ["<s>[Hi there</s>]"]
    assert marked("prompt", {"prompt": "<s>Hi ", "completion": "there</s>"}) == ["<s>Hi [there</s>]"]
    assert marked("prompt", row, template="chat") == ["<s><turn>user\nHi <end>\n<turn>assistant\n[there<end>]"]
    assert marked("text", {"text": "Hello"}) == ["<s>[Hello</s>]"]
    (alpaca,) = marked("instruction", {"instruction": "Add {x}", "input": "1 2", "output": "3"})
    assert alpaca.endswith("request.\n\n### Instruction:\nAdd {x}\n\n### Input:\n1 2\n\n### Response:\n[3</s>]")


TURNS = [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d"), ("user", "e")]
CHAT = {"messages": [{"role": role, "content": content} for role, content in TURNS]}
OPENING = "<s><turn>system\nS<end>\n<turn>user\na<end>\n<turn>assistant\n"


def test_every_assistant_turn_is_supervised_without_generation_markers():
    assert marked("messages", CHAT) == [f"{OPENING}[b<end>]\n<turn>user\nc<end>\n<turn>assistant\n[d<end>]"]


def test_a_template_that_rewrites_history_teaches_each_turn_in_its_real_context():
    thinking = "{% if loop.last and m.role == 'assistant' %}(think){% endif %}{{ m.content }}"
    assert marked("messages", CHAT, tiny.tokenizer(tiny.CHAT_TEMPLATE.replace("{{ m.content }}", thinking))) == [
        f"{OPENING}[(think)b<end>]",
        f"{OPENING}b<end>\n<turn>user\nc<end>\n<turn>assistant\n[(think)d<end>]",
    ]


def test_a_system_prompt_that_the_template_moves_to_the_last_question_is_kept():
    """As Mistral's does. It is then absent from any conversation that ends in a reply."""
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<turn>"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}:{% endif %}{{ m.content }}?"
        "{% else %} {{ m.content }}<end>{% endif %}{% endfor %}"
    )
    expected = ["<turn>S:a?[ b<end>]", "<turn>a? b<end><turn>S:c?[ d<end>]"]
    assert marked("messages", CHAT, tiny.tokenizer(template)) == expected


@pytest.mark.parametrize(("opening", "taught"), [("", "[(why)so<end>]"), ("(", "([why)so<end>]")])
def test_reasoning_that_the_template_drops_is_still_taught(opening, taught):
    """As DeepSeek-R1's do, one of which also opens the reasoning in its generation prompt."""
    template = tiny.CHAT_TEMPLATE.replace("m.content", "m.content.split(')')[-1]")
    tokenizer = tiny.tokenizer(template.replace("assistant\n{% endif", f"assistant\n{opening}{{% endif"))
    row = {"prompt": "a", "completion": "(why)so"}
    assert marked("prompt", row, tokenizer, template="chat") == [f"<s><turn>user\na<end>\n<turn>assistant\n{taught}"]


def test_a_template_is_never_told_the_real_date():
    tokenizer = tiny.tokenizer("{{ strftime_now('%d %b %Y') }}" + tiny.CHAT_TEMPLATE)
    assert marked("messages", CHAT, tokenizer)[0].startswith("26 Jul 2024<s>")


def test_content_may_be_a_list_of_text_parts():
    in_parts = [{"role": role, "content": [{"type": "text", "text": content}]} for role, content in TURNS]
    assert marked("messages", {"messages": in_parts}) == marked("messages", CHAT)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"weight": 0.5}, "has a weight that is neither 0 nor 1"),
        ({"tool_calls": [{"function": {"arguments": "{}"}}]}, "has a tool call with no name"),
        ({"content": [{"type": "image_url"}]}, "has a part that is not text"),
    ],
)
def test_no_part_of_a_reply_is_dropped_silently(extra, message):
    with pytest.raises(UserError, match=f"message 2 {message}"):
        marked("messages", {"messages": [CHAT["messages"][1], CHAT["messages"][2] | extra]})


def test_a_conversation_needs_a_chat_template():
    with pytest.raises(UserError, match="row 1 needs a chat template"):
        marked("messages", CHAT, tiny.tokenizer(None))


def test_long_rows_lose_prompt_and_never_response():
    assert marked("prompt", {"prompt": "abcdefghij", "completion": "XYZ"}, max_length=10) == ["<s>abhij[XYZ</s>]"]
    assert marked("text", {"text": "abcdefg"}, max_length=4) == ["<s>[abc]", "c[def]", "f[g</s>]"]
    with pytest.raises(UserError, match=r"row 1: the response alone has 11 tokens.*--data.max-length"):
        marked("prompt", {"prompt": "ab", "completion": "0123456789"}, max_length=10)


@pytest.mark.parametrize(("prompt", "expected"), [("a\n", ["b"]), ("a", ["b"]), ("b", ["▁", "b"])])
def test_the_generation_prompt_is_a_prefix_even_where_tokens_merge(prompt, expected):
    """SentencePiece's way: a space before any text. Here "b" + "b" would also merge across the boundary."""
    vocabulary = {token: id for id, token in enumerate(["</s>", "▁", "a", "b", "\n", "bb"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("b", "b")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    encoder = Encoder(tokenizer, "plain", DataConfig())
    ((tokens, _, start),) = next(encoder.encode([Record("", "prompt", "b", prompt)])).examples
    assert [tokens[:start].tolist()] == encoder.prompt_ids([prompt])
    assert tokenizer.convert_ids_to_tokens(tokens[start:]) == [*expected, "</s>"]


def test_a_model_with_only_sentencepieces_own_file(tmp_path):
    """As early LLaMA conversions are."""
    texts = [record.prompt for record in bookings("test")]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=tmp_path / "tokenizer", vocab_size=120, model_type="bpe"
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    encoder = Encoder(Source(str(tmp_path), None).tokenizer(), "plain", DataConfig())
    assert encoder.prompt_ids(["A table for two"]) == [theirs.encode("A table for two", add_bos=True)]


def test_the_quickstarts_held_out_bookings_are_unseen():
    assert not {record.response for record in bookings("train")} & {record.response for record in bookings("test")}
