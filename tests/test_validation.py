"""Validation during training, the best checkpoint, and runs that start from another."""

import json
import shutil

import numpy as np
import pytest
import tiny

import doran_jax
from doran_jax.runs import messages
from doran_jax.training.checkpoints import saved_steps


def curve(run):
    return {row["step"]: row["eval_loss"] for row in tiny.read_rows(run / "metrics.jsonl") if "eval_loss" in row}


def results(run):
    return json.loads((run / "results.json").read_text())


@pytest.fixture(scope="module")
def overfitting(flags, tmp_path_factory):
    """Flags of a run whose held-out answers are words, so that learning the digits soon hurts."""
    rows = [row | {"completion": "unknown"} for row in tiny.sums(4)]
    words = tiny.write_rows(tmp_path_factory.mktemp("words") / "words.jsonl", rows)
    return [*flags, "--data.eval", words, "--eval.every", 1, "--eval.no-exact-match"]


@pytest.fixture(scope="module")
def overfitted(overfitting, tmp_path_factory):
    run = tmp_path_factory.mktemp("overfitted")
    tiny.doran("train", *overfitting, "--workdir", run)
    return run


def test_validation_is_on_by_default_and_changes_no_training_loss(flags, trained, sums, tmp_path):
    tiny.doran("train", *flags, "--data.eval", sums, "--eval.every", 0, "--workdir", tmp_path)
    assert list(curve(trained)) == [2, 4, 6, 8, 10, 12] and not curve(tmp_path)
    assert tiny.losses(tmp_path) == tiny.losses(trained)
    assert "no best checkpoint" in tiny.refusal("eval", "--run", tmp_path, "--checkpoint", "best")


def test_the_best_checkpoint_is_kept_chosen_and_marked(overfitted, tmp_path):
    run, losses = shutil.copytree(overfitted, tmp_path / "run"), curve(overfitted)
    best = min(losses, key=losses.get)
    assert best < 8 and saved_steps(run / "checkpoints") == [best, 8, 12]
    assert results(run)["loss"] == pytest.approx(losses[12]) and "step_chosen_on_this_data" not in results(run)
    tiny.doran("eval", "--run", run, "--checkpoint", "best")
    assert (results(run)["loss"], results(run)["step_chosen_on_this_data"]) == (pytest.approx(losses[best]), True)
    tiny.doran("eval", "--run", run, "--checkpoint", 8)
    assert results(run)["loss"] == pytest.approx(losses[8])
    tiny.doran("export", "--run", run, "--checkpoint", "best", "--format", "merged", "--out", tmp_path / "best")
    opened = doran_jax.load_run(run, checkpoint="best")
    expected = tiny.logits(opened.model, opened.params, tiny.tokens())
    np.testing.assert_allclose(tiny.torch_logits(tiny.reference(tmp_path / "best"), tiny.tokens()), expected, atol=1e-4)
    assert f"one of [{best}, 8, 12]" in tiny.refusal("generate", "--run", run, "--checkpoint", 9, "--prompt", "a")
    tiny.doran("report", run)
    assert f"{best},{losses[best]:.4f}" in (run / "report/validation.csv").read_text()


def test_a_resumed_run_has_the_same_curve_and_best(overfitting, overfitted, tmp_path):
    run = shutil.copytree(overfitted, tmp_path / "run", ignore=shutil.ignore_patterns("12", "results.json"))
    tiny.doran("train", *overfitting, "--workdir", run)
    assert curve(run) == curve(overfitted)
    assert saved_steps(run / "checkpoints") == saved_steps(overfitted / "checkpoints")


def test_patience_ends_a_run_for_good(overfitting, overfitted, tmp_path, capsys):
    command, losses = ["train", *overfitting, "--eval.patience", 2, "--workdir", tmp_path], curve(overfitted)
    tiny.doran(*command)
    stop = next(step for step in losses if step > 2 and min(list(losses)[:step], key=losses.get) == step - 2)
    assert max(curve(tmp_path)) == results(tmp_path)["settings"]["step"] == stop < 12
    assert results(tmp_path)["step_chosen_on_this_data"]
    assert f"Stopped early at step {stop}" in capsys.readouterr().out
    tiny.doran(*command)
    assert "is finished" in capsys.readouterr().out and max(curve(tmp_path)) == stop


def test_a_validation_split_chooses_and_the_test_split_reports(flags, tmp_path):
    rows = tiny.sums(30)
    for name, part in {"train": rows[:24], "validation": rows[24:27], "test": rows[27:]}.items():
        tiny.write_rows(tmp_path / f"data/{name}.jsonl", part)
    run, data = tmp_path / "run", ["--data.train", tmp_path / "data", "--data.train-on-prompt"]
    tiny.doran("train", *flags, *data, "--eval.no-exact-match", "--workdir", run)
    tiny.doran("eval", "--run", run, "--checkpoint", "best")
    assert results(run)["step_chosen_on_this_data"] is False
    tiny.doran("eval", "--run", run, "--data", tmp_path / "data/validation.jsonl")
    last = tiny.read_rows(run / "metrics.jsonl")[-1]
    assert last["eval_loss"] == pytest.approx(results(run)["loss"])

    opened, scores = doran_jax.load_run(run), []
    for row in rows[24:27]:
        ids = np.array(tiny.tokenizer()(row["prompt"] + row["completion"] + "</s>").input_ids)
        logits = tiny.logits(opened.model, opened.params, np.pad(ids, (0, 32 - len(ids)))[None])[0, : len(ids) - 1]
        log_probs = logits[np.arange(len(ids) - 1), ids[1:]] - np.log(np.exp(logits).sum(1))
        scores += list(log_probs[-len(row["completion"]) - 1 :])
    assert last["eval_response_loss"] == pytest.approx(-np.mean(scores), abs=1e-4)


@pytest.mark.parametrize(
    ("losses", "advice"),
    [([3, 2, 1.5, 1.2], "still falling fast"), ([3, 1, 1.01, 1], ""), ([3, 1, 1.1, 1.2], "worse than step 2")],
)
def test_the_closing_lines_read_the_curve(losses, advice):
    pairs = list(enumerate(losses, start=1))
    notes = {"validation": {"losses": pairs}, "best_step": losses.index(min(losses)) + 1, "stopped_early": False}
    lines = messages.closing(notes, "run")
    assert len(lines) == bool(advice) and advice in "".join(lines)


@pytest.mark.parametrize("source", ["run", "peft"])
def test_a_warm_start_is_the_earlier_model_and_exports_as_one_adapter(source, trained, llama, sums, tmp_path):
    if source == "peft":
        tiny.doran("export", "--run", trained, "--format", "peft", "--out", tmp_path / "earlier")
    else:
        shutil.copytree(trained, tmp_path / "earlier")
    run = tmp_path / "run"
    command = ["train", "--init-from", tmp_path / "earlier", "--dtype", "float32"]
    command += ["--data.train", sums] * (source == "peft")
    command += ["--batch-size", 8, "--steps", 2, "--checkpoint-every", 1, "--optim.learning-rate", 0]
    command += ["--eval.every", 0, "--eval.no-exact-match"]
    assert "--init-from has 4" in tiny.refusal(*command, "--adapter.rank", 5, "--workdir", run)
    tiny.doran(*command, "--workdir", run)
    shutil.rmtree(tmp_path / "earlier")
    shutil.rmtree(run / "checkpoints/2")
    tiny.doran(*command, "--data.eval", sums, "--workdir", run)
    assert results(run)["loss"] == pytest.approx(results(trained)["loss"], abs=1e-4)
    tiny.doran("export", "--run", run, "--format", "peft", "--out", tmp_path / "out")
    settings = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["r"], settings["lora_alpha"]) == (str(llama), 4, 6)


def test_a_warm_started_classifier_keeps_its_classes_by_name(vision_flags, tmp_path):
    tiny.doran("train", *vision_flags, "--workdir", tmp_path / "first")
    photos = tiny.photos(tmp_path / "photos", 3, seed=3)
    (photos / "dark green").rename(photos / "yellow")
    changes = ["--init-from", tmp_path / "first", "--data.train", photos, "--optim.learning-rate", 0, "--steps", 1]
    tiny.doran("train", *vision_flags, *changes, "--workdir", tmp_path / "second")
    old, new = (tiny.adapter_of(tmp_path / name)["weights"]["head/kernel"] for name in ("first", "second"))
    np.testing.assert_array_equal(new, np.stack([old[:, 0], old[:, 2], 0 * old[:, 0]], axis=1))


def test_plan_takes_the_shape_of_a_warm_start(trained, capsys):
    tiny.doran("plan", "--init-from", trained, "--json")
    expected = json.loads((trained / "config.json").read_text())["parameters"]["trainable"]
    assert json.loads(capsys.readouterr().out)["trainable_parameters"] == expected


def test_more_steps_for_a_finished_run_name_the_flag(flags, trained):
    assert f"--init-from {trained}" in tiny.refusal("train", *flags, "--steps", 20, "--workdir", trained)
