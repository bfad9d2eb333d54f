"""Where text comes from, which columns and template it gets, and what a run says about it."""

import gzip
import hashlib
import http.server
import io
import json
import os
import shutil
import threading
import urllib.parse

import pyarrow.parquet
import pytest
import sentencepiece
import tiny
import transformers

from doran_jax import UserError
from doran_jax.cli.flags import parse_config
from doran_jax.data.text.bookings import bookings
from doran_jax.data.text.reader import read_records
from doran_jax.tasks.registry import make_task


@pytest.fixture
def task(llama):
    def make(source, *flags, model=llama):
        return make_task(parse_config("train", list(map(str, ["--model", model, "--data.train", source, *flags]))))

    return make


def texts(task):
    corpus = task.training_data().corpus
    return [task.encoder.tokenizer.decode(corpus[index].tokens) for index in range(len(corpus))]


def sizes(task):
    return len(task.training_data()), len(task.held_out_data() or [])


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


AB = [("a", "b"), ("c", "d")]


@pytest.mark.parametrize(
    ("name", "contents", "pairs"),
    [
        ("twice.csv", "prompt,completion\na,b\n\ufeffPrompt,completion\nc,d", AB),
        ("title.csv", "Text,\nprompt,completion\na,b\nc,d", AB),
        ("r.csv", '"prompt","completion"\n"1","a","b"\n"2","c","d"', AB),
        (
            "wrapped.json",
            '{"v": 1, "data": [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]}',
            AB,
        ),
        ("rows.csv.gz", gzip.compress(b"prompt,completion\na,007"), [("a", "007")]),
        ("speech.tsv", 'prompt\tcompletion\na\t"Go," I said.', [("a", '"Go," I said.')]),
        ("open.tsv", 'prompt\tcompletion\na\t"Once\nb\tc\nd\t5"', [("a", '"Once'), ("b", "c"), ("d", '5"')]),
        ("input.jsonl", '{"instruction": "", "input": "a", "output": "b"}', AB[:1]),
        ("lines.txt", "a, b\r\n\r\n c", [("", "a, b"), ("", " c")]),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_tables_as_people_keep_them(name, contents, pairs, tmp_path):
    assert [(record.prompt, record.response) for record in read_records(write(tmp_path / name, contents))] == pairs


def test_an_answer_may_be_a_json_boolean(tmp_path):
    row = {"instruction": "So? Answer format: true/false", "output": "it is false", "answer": False}
    assert next(read_records(tiny.write_rows(tmp_path / "rows.jsonl", [row]))).answer == "false"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_never_guessed(encoding, task, tmp_path):
    path = write(tmp_path / "rows.csv", "prompt;completion\r\nthé;3 €\r\n".encode(encoding))
    with pytest.raises(UserError, match=r"--data\.encoding"):
        texts(task(path))
    assert texts(task(path, "--data.encoding", encoding, "--data.template", "plain")) == ["<s>thé3 €</s>"]


def test_bad_rows_are_all_listed_or_all_skipped(task, tmp_path):
    good, empty = (json.dumps({"prompt": "a", "completion": text}) for text in ("b", ""))
    lines = [good, empty, '{"prompt": "a" "b"}', good, empty, json.dumps({"prompt": "a", "completion": "b" * 99})]
    path, flags = write(tmp_path / "rows.jsonl", "\n".join(lines)), ["--data.max-length", 64]
    with pytest.raises(UserError) as refusal:
        task(path, *flags).training_data()
    causes = ("line 2, line 5: completion is missing", "line 3: not valid JSON", "line 6: the response alone")
    assert all(text in str(refusal.value) for text in (*causes, "--data.skip-bad-rows"))
    skipping = task(path, *flags, "--data.skip-bad-rows")
    assert len(skipping.training_data()) == 2
    assert all(text in "\n".join(skipping.data_notes()) for text in (*causes, "Skipped 4 bad rows"))


@pytest.mark.parametrize(
    ("rows", "columns", "message"),
    [
        ([{"prompt": "a", "extra": "b", "completion": "c"}], ["input=extar"], "input=extar.*no 'extar'"),
        ([{"text": "a", "kind": "b"}], ["label=knid"], "label=knid.*no 'knid'"),
        ([{"prompt": "a", "extra": "b", "completion": "c"}], ["answer=extra"], "have no answer"),
        ([{"text": "a"}, {"prompt": "b", "completion": "c", "text": "d"}], [], "line 2: it has prompt and completion"),
        ([{"text": str(i), "mood": "ab"[i % 2]} for i in range(6)], [], "columns label=mood.*columns label="),
        ([{"prompt": "a", "completion": "b", "system": "c"}], [], "the plain template cannot show"),
    ],
)
def test_no_column_is_dropped_or_guessed_at(rows, columns, message, task, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(UserError, match=message):
        texts(task(path, "--data.template", "plain", "--data.columns", *columns))


def test_columns_are_used_or_named_as_unused(task, tmp_path):
    path = write(tmp_path / "rows.csv", "ID,prompt,context,completion\n1,a,b,c")
    with_context, without = (task(path, "--data.template", "plain", *f) for f in ([], ["--data.columns", "input="]))
    assert (texts(with_context), with_context.data_notes()) == (["<s>a\n\nbc</s>"], ["Unused columns: 'ID'."])
    assert (texts(without), without.data_notes()) == (["<s>ac</s>"], ["Unused columns: 'ID', 'context'."])


def test_a_chat_model_is_trained_in_its_own_template_once(task, tmp_path):
    prompt = "<s><turn>user\na<end>\n<turn>assistant\n"
    for row in (
        {"prompt": "a", "completion": "b"},
        {"instruction": "a", "output": "b"},
        {"prompt": prompt, "completion": "b"},
        {"prompt": prompt, "completion": "b<end>\n"},
    ):
        run = task(tiny.write_rows(tmp_path / "rows.jsonl", [row]))
        assert texts(run) == [f"{prompt}b<end>"]
        assert run.encoder.prompt_ids(["a"]) == [tiny.tokenizer()(prompt, add_special_tokens=False).input_ids]
        assert run.encoder.template_tokens[1:] == [2, 3]


@pytest.fixture(scope="module")
def sentencepiece_llama(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    shutil.copy(llama / "config.json", folder)
    sentences = iter(record.prompt for record in bookings("test"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix=folder / "tokenizer", vocab_size=120, model_type="bpe", minloglevel=2
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": tiny.CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("template", ["chat", "alpaca", "plain"])
@pytest.mark.parametrize("base", ["llama", "sentencepiece_llama"])
def test_an_export_has_the_bases_tokenizer_and_the_runs_template(base, template, task, sums, tmp_path, request):
    base = request.getfixturevalue(base)
    run = task(sums, "--data.template", template, model=base)
    run.export_extras(tmp_path)
    changed = {
        path.name for path in base.glob("tokenizer*.[jm]*") if path.read_bytes() != (tmp_path / path.name).read_bytes()
    }
    holds_template = "chat_template" in json.loads((base / "tokenizer_config.json").read_text())
    assert changed == ({"tokenizer_config.json"} if holds_template and template != "chat" else set())
    served = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompts = ["A table for two", ' "two" {{ x }} \n']
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    assert served.apply_chat_template(chats, add_generation_prompt=True).input_ids == run.encoder.prompt_ids(prompts)


def test_folders_in_the_hubs_layout_and_patterns(task, tmp_path):
    rows = tiny.sums(12)
    for name, part in {
        "train-00000-of-00002": rows[:5],
        "train-00001-of-00002": rows[5:9],
        "test-00000-of-00001": rows[9:],
    }.items():
        write_parquet(tmp_path / f"data/{name}.parquet", part)
    assert sizes(task(tmp_path)) == (9, 3)
    assert sizes(task(tmp_path / "data/*-00000-*.parquet")) == (8, 0)


def test_a_file_that_no_split_takes_is_named(task, tmp_path):
    for name in ("train", "more"):
        tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.sums(2))
    run = task(tmp_path)
    assert sizes(run) == (2, 0) and "more.jsonl" in run.data_notes()[0]


def test_parquets_label_numbers_get_their_names(task, tmp_path):
    features = {"info": {"features": {"label": {"names": ["no_way", "sure"], "_type": "ClassLabel"}}}}
    table = pyarrow.table({"text": ["a", "b"], "label": [1, 0]}, metadata={"huggingface": json.dumps(features)})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert texts(task(tmp_path / "rows.parquet", "--data.template", "plain")) == ["<s>asure</s>", "<s>bno way</s>"]


@pytest.fixture
def hub():
    """A loopback server with two datasets."""
    splits = "[{split: train, path: a.csv}, {split: dev, path: b.csv}]"
    pictures = pyarrow.table({"image": [{"bytes": b"PNG", "path": "a.png"}], "label": ["owl"]})
    pyarrow.parquet.write_table(pictures, parquet := io.BytesIO())
    repositories = {
        "me/codes": {
            "README.md": f"---\nconfigs:\n- config_name: default\n  data_files: {splits}\n---".encode(),
            "a.csv": b"prompt,completion\na,007\nb,NA\n",
            "b.csv": b"prompt,completion\nc,1\n",
        },
        "me/pictures": {
            "README.md": b"---\nconfigs:\n- config_name: owls\n  data_files: c.parquet\n---",
            "c.parquet": parquet.getvalue(),
        },
    }
    commit = "c" * 40

    def respond(path, form):
        repository = next((name for name in repositories if name in path), None)
        files = repositories.get(repository, {})
        if not repository or "/resolve/" in path:
            return files.get(path.rpartition("/")[2]), "EntryNotFound" if repository else "RepoNotFound"
        entries = [
            {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for name, body in files.items()
            if name in form.get("paths", files)
        ]
        about = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return json.dumps(entries if "/tree/" in path or "/paths-info/" in path else about).encode(), None

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            form = urllib.parse.parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            body, error = respond(urllib.parse.urlparse(self.path).path, form)
            self.send_response(404 if body is None else 200)
            headers = {"X-Error-Code": error} if body is None else {"ETag": hashlib.sha1(body).hexdigest()}
            for name, value in (headers | {"X-Repo-Commit": commit, "Content-Length": len(body or b"")}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body or b"" if self.command != "HEAD" else b"")

        do_HEAD = do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


READ_FROM_THE_HUB = """
import json, datasets, huggingface_hub
from doran_jax import UserError
from doran_jax.data import hub_datasets
from doran_jax.data.images.sources import open_images
from doran_jax.data.row_notes import RowNotes
from doran_jax.data.text.columns import Columns
from doran_jax.data.text.reader import Reader
from doran_jax.data.text.sources import TextSource

def read(source, role):
    try:
        (records,) = TextSource(source).tasks(role, Reader(Columns({}), RowNotes())).values()
        return [record.response for record in records]
    except UserError as error:
        return str(error)

images = open_images("hf:me/pictures/owls", "train")
assert (images.labels, images.read(0)) == (["owl"], b"PNG")
found = [read("hf:me/codes", "train"), read("hf:me/codes", "test"), read("hf:me/codes:dev", "train")]
found += [read("hf:me/codes:other", "train"), read("hf:me/absent", "train")]
hub_datasets._listed_on_hub.cache_clear()
huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
print(json.dumps([*found, read("hf:me/codes", "train")]))
"""


def test_a_hub_dataset_is_read_as_typed_and_again_without_a_network(hub, tmp_path, monkeypatch):
    """In a process of its own, since the hub's address is read on import."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    settings = {"HF_ENDPOINT": hub, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    for name, value in (settings | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}).items():
        monkeypatch.setenv(name, value)
    *found, no_split, no_dataset, offline = json.loads(tiny.finish(tiny.spawn(code=READ_FROM_THE_HUB)).splitlines()[-1])
    assert found == [["007", "NA"], ["1"], ["1"]] and offline == found[0]
    assert "no split 'other', only train, dev" in no_split and "hf:me/absent cannot be read" in no_dataset


def test_other_held_out_data_may_have_our_names_but_not_lack_a_mapped_context(task, tmp_path):
    train = tiny.write_rows(tmp_path / "a.jsonl", [{"q": "a", "notes": "b", "completion": "c"}])
    flags = ["--data.eval", tiny.write_rows(tmp_path / "b.jsonl", tiny.sums(2)), "--data.columns", "prompt=q"]
    assert sizes(task(train, *flags)) == (1, 2)
    with pytest.raises(UserError, match=r"input=notes: .*b\.jsonl"):
        sizes(task(train, *flags, "input=notes"))
