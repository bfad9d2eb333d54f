"""Text classifiers against transformers, and the scores of classifiers and of free text."""

import csv
import json
import shutil

import numpy as np
import pytest
import scipy.special
import tiny
import torch

import doran_jax
from doran_jax.tasks import answer_scores
from doran_jax.tasks.class_scores import class_scores

LABELS = ["card", "card_lost", "cash_back"]
ROWS = [(f"{'xyz'[index % 3] * (1 + index % 4)}{'.' * 40 * (index == 5)}", LABELS[index % 3]) for index in range(12)]


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def tickets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    write_csv(folder / "train.csv", [("Message", "Topic"), *ROWS])
    write_csv(folder / "test.csv", [("Message", "Topic"), *ROWS[:5], ("xx", "cash_back"), ("zzzzz", "cash_back")])
    return folder


@pytest.fixture(scope="module")
def classifier(flags, tickets, tmp_path_factory):
    run = tmp_path_factory.mktemp("classifier") / "run"
    data = ["--data.train", tickets, "--data.columns", "text=Message", "label=Topic", "--data.template", "chat"]
    tiny.doran("train", *flags, *data, "--adapter.targets", "q", "v", "up", "down", "--steps", 120, "--workdir", run)
    return run


def test_the_loss_alone_is_the_same_loss_and_ranks_no_label(classifier, monkeypatch, tmp_path):
    whole = doran_jax.load_run(classifier).evaluate().results
    monkeypatch.setattr("doran_jax.tasks.language.label_log_probs", None)
    tiny.doran("eval", "--run", classifier, "--eval.loss-only", "--workdir", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results.pop("settings")["loss_only"]
    assert results == {name: whole[name] for name in ("loss", "examples", "overlap")}


def test_each_labels_probability_is_its_share_of_the_likelihood_in_transformers(llama, tickets, tmp_path):
    data = ["--data", tickets / "train.csv", "--data.columns", "text=Message", "label=Topic"]
    tiny.doran("eval", "--model", llama, *data, "--dtype", "float32", "--workdir", tmp_path)
    model, tokenizer, predictions = (
        tiny.reference(llama),
        tiny.tokenizer(),
        tiny.read_rows(tmp_path / "predictions.jsonl"),
    )

    def log_likelihood(text, label):
        chat = [{"role": "user", "content": text}, {"role": "assistant", "content": label.replace("_", " ")}]
        ids = tokenizer.apply_chat_template(chat, return_dict=False)[:-1]
        log_probs = torch.tensor(tiny.torch_logits(model, [ids])[0]).log_softmax(-1)
        return sum(log_probs[index - 1, ids[index]].item() for index in range(len(ids) - len(label) - 1, len(ids)))

    assert len(predictions) == len(ROWS)
    for line in predictions:
        expected = scipy.special.log_softmax([log_likelihood(line["prompt"], label) for label in LABELS])
        assert line["prediction"] == LABELS[expected.argmax()]
        assert line["probability"] == pytest.approx(np.exp(expected.max()), abs=1e-5)


def test_a_classifier_learns_and_counts_its_overlap(classifier):
    results = json.loads((classifier / "results.json").read_text())
    assert results["confusions"] == [{"answer": "cash_back", "prediction": "card", "count": 1}]
    assert (results["accuracy"], results["majority"], results["overlap"]) == (6 / 7, 3 / 7, 6), "Only zzzzz is new."


def test_class_scores_by_hand():
    pairs = ["aa", "aa", "ab", "bb", "bd", "bd"]
    scores = class_scores(list("abcd"), [{"answer": a, "prediction": p} for a, p in pairs])
    assert scores["per_class"]["b"] == {"precision": 1 / 2, "recall": 1 / 3, "f1": 2 / 5, "examples": 3}
    assert scores["macro_f1"] == pytest.approx((4 / 5 + 2 / 5 + 0) / 3), "c occurs nowhere, and d only as a mistake."
    assert scores["confusions"][0] == {"answer": "b", "prediction": "d", "count": 2}
    assert scores["confusion_matrix"][1] == [0, 1, 0, 2]


@pytest.mark.parametrize(
    ("prediction", "is_right"),
    [
        ('<call>[{"arguments":{"b":2.0,"a":"x"},"name":"f","id":"other"}]', True),
        ('<call>[{"name": "f", "arguments": {"a": "x", "b": "2"}}]', False),
        ('<call>[{"name": "f", "arguments": {"a": "x", "b": 2}}, {"name": "f", "arguments": {}}]', False),
        ('<call>[{"name": "f", "arguments": {"a": "x", "b": 2}', False),
    ],
)
def test_tool_calls_are_compared_as_json(prediction, is_right):
    reference = '<call>[{"name": "f", "arguments": {"a": "x", "b": 2}, "id": "call00001"}]'
    assert answer_scores.same_calls(prediction, reference) == is_right


def test_calls_in_another_notation_must_be_equal():
    assert answer_scores.same_calls("f(a=1) ", "f(a=1)") and not answer_scores.same_calls("g(a={})", "f(a={})")


def test_a_final_answer_is_the_last_match_and_numbers_compare_by_value():
    assert answer_scores.final_answer("#### 1\nno, #### 1,200.", answer_scores.GSM8K_PATTERN) == "1,200."
    assert answer_scores.same_final_answer("1,200.", "1200.0") and not answer_scores.same_final_answer("1,2", "12")
    assert answer_scores.default_pattern(["a\n#### 1", "#### Title\ntext"]) is None


def test_predict_keeps_every_row_and_column(classifier, tmp_path, capsys):
    rows = [("ID", "Message", "prediction"), ("007", "yy", "a, b"), ("008", "", ""), ("009", "zzz", "=1")]
    table, lines = (
        write_csv(tmp_path / "new.csv", rows),
        tiny.write_rows(tmp_path / "new.jsonl", [{"text": "x", "n": 2}]),
    )
    capsys.readouterr()
    message = tiny.refusal("predict", "--run", classifier, "--top-k", 3, tmp_path / "absent.csv", table)
    assert "2 of 4 got no label" in message and "new.csv, line 3: text is missing" in message
    _, *printed = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [(row["ID"], row["Message"], row["input_prediction"]) for row in printed] == rows[1:]
    assert [row["prediction"] for row in printed] == ["card_lost", "", "cash_back"]
    assert sum(float(printed[0][f"probability{rank}"]) for rank in ("", "_2", "_3")) == pytest.approx(1)
    tiny.doran("predict", "--run", classifier, "--json", lines)
    assert json.loads(capsys.readouterr().out).items() > {"text": "x", "n": 2, "prediction": "card"}.items()


def test_a_metric_of_the_users_own(classifier):
    evaluation = doran_jax.load_run(classifier).evaluate(
        metrics={"same_start": lambda said, right: said[:3] == right[:3]}
    )
    assert evaluation.results["same_start"] == 6 / 7 and evaluation.predictions[5]["same_start"] == 0


def test_the_report_shows_the_confusions_and_the_mistakes(classifier, tmp_path):
    run = shutil.copytree(classifier, tmp_path / "run")
    tiny.doran("report", run)
    assert (run / "report/confusion.csv").read_text().splitlines()[3] == "cash_back,1,0,2"
    assert "| xx | cash\\_back | card |" in (run / "report/index.md").read_text()
