"""What earlier releases wrote must still open. The files under stored/ are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny

import doran_jax
from doran_jax import kan

STORED = tiny.ROOT / "tests/stored/format1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_a_run_of_format_1_opens_exports_and_resumes(tmp_path):
    run, model = shutil.copytree(STORED / "run", tmp_path / "run"), STORED / "model"
    opened, tokens = doran_jax.load_run(str(run), model=str(model)), np.array([[0, 50, 60]])
    np.testing.assert_allclose(
        tiny.logits(opened.model, opened.params, tokens)[0, -1, :8], EXPECTED["logits"], atol=1e-4
    )

    tiny.doran("export", "--run", run, "--model", model, "--format", "peft", "--out", tmp_path / "peft")
    exported = peft.PeftModel.from_pretrained(tiny.reference(model), tmp_path / "peft")
    np.testing.assert_allclose(tiny.torch_logits(exported, tokens)[0, -1, :8], EXPECTED["logits"], atol=1e-4)

    tiny.doran("train", *EXPECTED["flags"], "--model", model, "--data.train", STORED / "rows.jsonl", "--workdir", run)
    assert tiny.losses(run) == pytest.approx(EXPECTED["losses"], rel=1e-4)
    assert tiny.losses(run)[:4] == tiny.losses(STORED / "run")


def test_a_kan_of_format_1_predicts():
    assert kan.Model.load(STORED / "kan")([[0.3, 0.2]]) == pytest.approx(EXPECTED["kan"], rel=1e-9)


def test_a_sweep_of_format_1_repeats_no_run_and_is_reported(tmp_path, monkeypatch):
    def runs(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.glob("sweep/runs/*/*.json*")}

    monkeypatch.chdir(copy := shutil.copytree(STORED, tmp_path / "stored"))
    tiny.doran("sweep", "--config", "sweep.py")
    assert runs(copy) == runs(STORED)
    tiny.doran("report", "sweep")
    assert "base,21.59,5.2843" in (copy / "sweep/report/loss.csv").read_text()


def test_a_sweep_of_format_1_goes_on_in_the_template_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.chdir(copy := shutil.copytree(STORED, tmp_path / "stored"))
    (run,) = copy.glob("sweep/runs/*-test-*")
    losses = tiny.losses(run)
    shutil.rmtree(run)
    tiny.doran("sweep", "--config", "sweep.py")
    assert tiny.losses(run) == pytest.approx(losses, rel=1e-4)


def test_a_run_of_format_2_opens_and_resumes(tmp_path):
    """It was stopped after step 4 of 8. Its model and rows are format 1's."""
    stored, model = STORED.with_name("format2"), STORED / "model"
    run, expected = shutil.copytree(stored / "run", tmp_path / "run"), json.loads((stored / "run.json").read_text())
    opened = doran_jax.load_run(run, model=str(model), checkpoint="best")
    logits = tiny.logits(opened.model, opened.params, np.array([[0, 50, 60]]))
    np.testing.assert_allclose(logits[0, -1, :8], expected["logits"], atol=1e-4)

    data = ["--data.train", STORED / "rows.jsonl", "--data.eval", STORED / "rows.jsonl"]
    tiny.doran("train", *expected["flags"], "--model", model, *data, "--workdir", run)
    assert tiny.losses(run) == pytest.approx(expected["losses"], rel=1e-4)
    assert tiny.read_rows(run / "metrics.jsonl")[:4] == tiny.read_rows(stored / "run/metrics.jsonl")


def test_a_quantized_preference_run_of_format_2_resumes_without_the_run_that_it_started_from(tmp_path, monkeypatch):
    """It was stopped after step 2 of 4."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("format2") / "preference", tmp_path / "stored"))
    expected, model = json.loads(Path("expected.json").read_text()), STORED / "model"
    assert doran_jax.load_run("run", model=str(model)).evaluate().results["margin"] == pytest.approx(
        expected["margin"], abs=1e-4
    )
    tiny.doran("train", *expected["flags"], "--model", model)
    assert tiny.losses(Path("run")) == pytest.approx(expected["losses"], rel=1e-4)
