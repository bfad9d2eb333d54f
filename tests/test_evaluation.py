"""`doran eval` and `doran generate` against transformers, and the benchmark's download."""

import http.server
import json
import threading

import numpy as np
import pytest
import sacrebleu
import tiny
import torch
from test_conversations import TOOL_SPELLINGS, TOOL_TEMPLATE

from doran_jax import UserError
from doran_jax.config import Config, DataConfig, EvalConfig
from doran_jax.data.text import commonsense
from doran_jax.data.text.choices import first_choice
from doran_jax.data.text.templates import ALPACA
from doran_jax.runs.loading import open_model
from doran_jax.tasks import scoreboard
from doran_jax.tasks.generation import Generator


def log_likelihood(model, prompt, response):
    """Summed over the response, and its number of tokens."""
    start, ids = len(tiny.tokenizer()(prompt).input_ids), tiny.tokenizer()(prompt + response).input_ids
    log_probs = torch.tensor(tiny.torch_logits(model, [ids])[0]).log_softmax(-1)
    return sum(log_probs[index - 1, ids[index]].item() for index in range(start, len(ids))), len(ids) - start


def test_held_out_loss_is_the_mean_over_response_tokens(llama, sums, tmp_path):
    plain = ["--data.template", "plain", "--dtype", "float32"]
    tiny.doran("eval", "--model", llama, "--data", sums, *plain, "--workdir", tmp_path)
    model = tiny.reference(llama)
    total, count = np.sum([log_likelihood(model, r["prompt"], r["completion"] + "</s>") for r in tiny.sums(40)], axis=0)
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["loss"], results["accuracy"]) == (pytest.approx(-total / count, abs=1e-4), 0)


def test_a_memorised_set_is_matched_exactly_at_any_batch_size(flags, tmp_path, capsys):
    rows = tiny.sums(5)
    seen, run = tiny.write_rows(tmp_path / "seen.jsonl", rows), tmp_path / "run"
    everything = ["--adapter.targets", "q", "v", "up", "down", "--adapter.dropout", 0, "--steps", 150]
    tiny.doran("train", *flags, *everything, "--data.train", seen, "--data.eval", seen, "--workdir", run)
    assert json.loads((run / "results.json").read_text())["accuracy"] == 1

    half_right = tiny.write_rows(tmp_path / "other.jsonl", [*rows[:4], rows[4] | {"completion": "4"}])
    tiny.doran("eval", "--run", run, "--data", half_right, "--eval.batch-size", 3)
    assert json.loads((run / "results.json").read_text())["accuracy"] == 0.8
    assert [row["prediction"] for row in tiny.read_rows(run / "predictions.jsonl")] == [r["completion"] for r in rows]
    assert json.loads((run / "earlier/1/results.json").read_text())["accuracy"] == 1

    capsys.readouterr()
    tiny.doran("generate", "--run", run, "--prompt", rows[3]["prompt"], "--prompt", rows[1]["prompt"], "--beams", 2)
    assert capsys.readouterr().out.split() == [rows[3]["completion"], rows[1]["completion"]]
    (tmp_path / "prompts.txt").write_bytes(f"{rows[3]['prompt']}\r\n\r\n".encode())
    tiny.doran("generate", "--run", run, "--prompts", tmp_path / "prompts.txt", "--json")
    assert json.loads(capsys.readouterr().out) == rows[3], "The prompt's last space is part of it."


def question(index, words):
    answer = words[index * index % len(words)]
    instruction = f"Question {index}?\n\nAnswer format: {'/'.join(words)}"
    return {"instruction": instruction, "input": "", "output": f"it is {answer}", "answer": answer}


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    for task, words in {"boolq": ["true", "false"], "ARC-Easy": ["answer1", "answer2", "answer3"]}.items():
        for split in ("train", "test"):
            tiny.write_rows(folder / task / f"{split}.json", [question(index, words) for index in range(12)])
    return folder


def test_both_protocols_match_transformers(llama, benchmark, tmp_path, capsys):
    protocols = ["--eval.protocols", "published", "likelihood", "--eval.limit", 4, "--data.template", "alpaca"]
    tiny.doran("eval", "--model", llama, "--data", benchmark, "--dtype", "float32", "--workdir", tmp_path, *protocols)
    printed, predictions, model = (
        capsys.readouterr().out,
        tiny.read_rows(tmp_path / "predictions.jsonl"),
        tiny.reference(llama),
    )
    assert all(text in printed for text in ("Protocol: published", "Protocol: likelihood", "BoolQ", "Majority class"))
    assert len(predictions) == 16
    assert max(row["row"] for row in predictions) > 3, "A limit takes a sample, not the head."
    for row in predictions:
        prompt = ALPACA.format(paired="", instruction=row["prompt"], input="")
        if row["protocol"] == "likelihood":
            expected = {word: log_likelihood(model, prompt, f"it is {word}")[0] for word in row["log_likelihoods"]}
            assert row["log_likelihoods"] == pytest.approx(expected, abs=1e-3)
            assert row["prediction"] == max(expected, key=expected.get)
        else:
            ids = torch.tensor([tiny.tokenizer()(prompt).input_ids])
            made = model.generate(ids, num_beams=4, max_new_tokens=32)[0, ids.shape[1] :]
            assert row["text"] == tiny.tokenizer().decode(made[made != 1])
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["accuracy"], results["protocols"]["published"]["unparsed"]) == (0, 1)


def test_the_papers_config_runs_on_a_local_copy(llama, benchmark, tmp_path, capsys):
    config = tiny.ROOT / "configs/llama7b_doran.py"
    tiny.doran(
        "train", "--config", config, "--model", llama, "--data.train", benchmark, "--steps", 2, "--workdir", tmp_path
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["protocols"]["published"]["tasks"]) == ["boolq", "ARC-Easy"]
    assert tiny.read_rows(tmp_path / "metrics.jsonl")[0]["examples"] == 24


def test_scores_are_a_plain_mean_over_tasks():
    rows = [("piqa", "a", "a"), ("piqa", "a", None), ("piqa", "a", "b"), ("piqa", "b", "b"), ("boolq", "a", "a")]
    predictions = [
        {"task": t, "protocol": "published", "answer": a, "prediction": p, "correct": a == p} for t, a, p in rows
    ]
    board = scoreboard.tally(predictions, "published")
    assert board["tasks"]["piqa"] == {"accuracy": 0.5, "error": 0.25, "majority": 0.75, "unparsed": 0.25, "rows": 4}
    assert (board["accuracy"], board["error"]) == (0.75, 0.125)


def test_the_first_choice_word_is_the_answer():
    assert first_choice("not ending3, ending1", ["ending1", "ending2"]) == "ending3"
    assert first_choice("false or true", ["true", "false"]) == "false"
    assert first_choice("no idea", ["true", "false"]) is None


@pytest.fixture
def upstream(monkeypatch, tmp_path):
    """A loopback server that plays the faults in `script`, one for each request, and then behaves."""
    body, script, requests = json.dumps([question(index, ["true", "false"]) for index in range(50)]).encode(), [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault = script.pop(0) if script else None
            requests.append(self.path)
            self.send_response(404 if fault == "missing" else 200)
            if fault != "cut, with no length":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault else body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(commonsense, "UPSTREAM", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        yield body, script, requests
        server.shutdown()


@pytest.mark.parametrize("fault", ["cut", "cut, with no length", "missing"])
def test_a_failed_download_is_never_taken_for_a_whole_one(upstream, fault):
    body, script, requests = upstream
    script.append(fault)
    with pytest.raises(UserError, match=r"Could not download .*commonsense_170k.json"):
        commonsense.files("train")
    assert not commonsense.cached_path(commonsense.TRAIN_FILE).exists()
    for _ in range(2):
        assert commonsense.files("train")["commonsense_170k"].read_bytes() == body
    assert requests == ["/ft-training_set/commonsense_170k.json"] * 2


def test_the_papers_config_fetches_its_own_data(upstream, llama, tmp_path):
    config, quick = (
        tiny.ROOT / "configs/llama7b_doran.py",
        ["--steps", 1, "--eval.protocols", "likelihood", "--eval.limit", 1],
    )
    tiny.doran("train", "--config", config, "--model", llama, *quick, "--workdir", tmp_path / "run")
    assert upstream[2][1:] == [f"/dataset/{task}/test.json" for task in commonsense.TASKS]
    assert len(tiny.read_rows(tmp_path / "run/predictions.jsonl")) == 8


@pytest.fixture
def scripted(llama, tmp_path, monkeypatch):
    """Evaluates rows as if the model gave these answers, in order. Returns the results and the predictions."""

    def evaluate(rows, answers, tokenizer=None, **settings):
        data = DataConfig(eval=str(tiny.write_rows(tmp_path / "rows.jsonl", rows)))
        run = open_model(Config(model=str(llama), dtype="float32", data=data, eval=EvalConfig(**settings)), None)
        run.task._tokenizer = tokenizer or run.task._tokenizer
        ids = [[*tiny.tokenizer()(answer).input_ids[1:], run.task.encoder.end_token] for answer in answers]
        monkeypatch.setattr(Generator, "tokens", lambda *arguments, **options: ids)
        return run.evaluate()

    return evaluate


def test_free_text_gets_chrf_against_all_of_a_prompts_references(scripted):
    pairs = [("a", "the red pub"), ("b", "a cheap cafe"), ("a", "a pub that is red")]
    evaluation = scripted([{"prompt": p, "completion": c} for p, c in pairs], ["a pub that is red", "a cafe"])
    expected = sacrebleu.corpus_chrf(
        ["a pub that is red", "a cafe"], [["the red pub", "a cheap cafe"], ["a pub that is red", None]]
    )
    assert (evaluation.results["chrf"], evaluation.results["accuracy"]) == (expected.score, 1 / 3)
    assert "expected 'a cheap cafe'" in evaluation.summary


def test_gsm8ks_final_answers_are_found_with_no_flag(scripted):
    rows = [{"prompt": str(index), "completion": f"{'Think. ' * 10}\n#### 1000"} for index in range(4)]
    results = scripted(rows, ["So\n#### 1,000", "#### 100", "1000", "#### 1000"]).results
    assert (results["accuracy"], results["unparsed"]) == (0.5, 0.25)
    assert scripted(rows, ["1000"] * 4, answer_pattern=r"\d+").results["accuracy"] == 1
    with pytest.raises(UserError, match=r"line 1: --eval\.answer-pattern 'zebra' finds nothing"):
        scripted(rows, [], answer_pattern="zebra")


def test_every_turn_is_scored_on_request_and_a_call_as_json(scripted):
    rows, tokenizer = [TOOL_SPELLINGS["OpenAI"]], tiny.tokenizer(TOOL_TEMPLATE)
    assert [line["answer"] for line in scripted(rows, ["Seven"], tokenizer).predictions] == ["Seven"]
    evaluation = scripted(rows, ['{"arguments":{"n":2.50},"name":"add"}', "Six"], tokenizer, every_turn=True)
    assert [(line["message"], line["correct"]) for line in evaluation.predictions] == [(2, True), (4, False)]
    assert (evaluation.results["accuracy"], evaluation.results["tool_call_accuracy"]) == (0.5, 1)


def test_a_reference_is_saved_as_it_was_written(scripted):
    evaluation = scripted([{"prompt": "a", "completion": "It is </s> here."}], ["b"])
    assert evaluation.predictions[0]["answer"] == "It is </s> here."
