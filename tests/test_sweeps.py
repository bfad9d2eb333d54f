"""`doran sweep` and `doran report`."""

import csv
import dataclasses
import json
import platform
import shutil

import jax
import numpy as np
import pytest
import scipy.stats
import tiny

from doran_jax import Config, UserError, load_run, train
from doran_jax.cli.flags import read_config
from doran_jax.files import write_json
from doran_jax.runs.layout import Layout
from doran_jax.studies import Sweep, Tune, designs, page, paper, tuning
from doran_jax.studies.folder import SweepFolder
from doran_jax.studies.report import report

RATE = designs.RATE
SWEEP = """
from doran_jax import Config
from doran_jax.studies import Sweep
def get_config():
    rates = {"optim.learning_rate": (0.0, 0.02, 1e30)}
    grid = {"optim.weight_decay": (0.05, 0.1)}  # Without decay, even a rate of 1e30 can stay finite.
    return Sweep(Config(workdir="unused"), grid=grid, tune=rates, seeds=(0, 1), metric="loss")
"""


def table(path):
    with open(path) as file:
        return list(csv.reader(file))


@pytest.fixture
def command(vision_flags, tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP)
    at = vision_flags.index("--optim.learning-rate")
    flags = vision_flags[:at] + vision_flags[at + 2 :]
    return ["sweep", "--config", tmp_path / "sweep.py", *flags, "--checkpoint-every", 99, "--workdir", tmp_path / "out"]


def test_a_sweep_validates_then_tests_across_workers_and_resumes(command, photos, tmp_path, monkeypatch, caplog):
    loads, load_base, out = [], Layout.load_base, tmp_path / "out"
    monkeypatch.setattr(Layout, "load_base", lambda self: loads.append(1) or load_base(self))
    jax.clear_caches()
    caplog.set_level("DEBUG", "jax._src.interpreters.pxla")
    tiny.doran(*command, "--workers", 2, "--worker", 1)
    assert len(loads) == 1 and caplog.text.count("Compiling jit(update_step)") == 1
    assert "unfinished" in report(str(out)).read_text()
    first = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/*.json*")}
    tiny.doran(*command)
    assert all(path.stat().st_mtime_ns == time for path, time in first.items())

    assert len(list(out.glob("runs/*val*/diverged.txt"))) == 2 and len(list(out.glob("runs/*"))) == 10
    for run in out.glob("runs/*-val-*/predictions.jsonl"):
        images = [row["image"] for row in tiny.read_rows(run)]
        assert len(images) == 2 and all(image.startswith(str(photos / "train")) for image in images)
        assert json.loads((run.parent / "config.json").read_text())["data"]["examples"] == 19
    tested = [json.loads(path.read_text()) for path in out.glob("runs/*-test-*/config.json")]
    assert {(r["config"]["optim"]["learning_rate"], r["data"]["examples"]) for r in tested} == {(0.02, 21)}

    # Sharing the base must leave each run what it would have been alone.
    alone = Config.from_dict(tested[-1]["config"])
    results = train(dataclasses.replace(alone, workdir=str(tmp_path / "alone")))
    assert results["loss"] == SweepFolder(str(out)).outcome(alone.workdir.rpartition("/")[2]).results["loss"]
    tiny.doran("report", out)
    assert len(table(out / "report/runs.csv")) == 11
    assert (out / "report/validation_by_optim.learning_rate.png").exists()


def test_mistakes_are_refused_before_any_run(command, photos, tmp_path):
    assert "so a flag cannot" in tiny.refusal(*command, "--optim.learning-rate", 0.1)
    assert "has no test split" in tiny.refusal(*command, "--data.train", photos / "train")
    assert "does not exist" in tiny.refusal(*command, "--tasks", photos, tmp_path / "absent")
    assert "must be below --workers" in tiny.refusal(*command, "--worker", 1)
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match=r"no setting 'optim\.lr'"):
        Sweep(Config(workdir="x"), tasks=["a"], tune={"optim.lr": (1, 2)}).expand()


def made_up(folder, sweep, score):
    """A sweep folder whose results come from `score(config)`, which gives None for a run that diverged."""
    cells, configs = sweep.expand()
    stored = SweepFolder(str(folder))
    stored.write_record(sweep, cells)
    for name, config in configs.items():
        run = stored.run(name)
        run.path.mkdir(parents=True)
        write_json(run.record, {"format": 1, "config": {}, "steps": 1, "parameters": {"trainable": 1, "all": 200}})
        if score(config) is None:
            stored.mark_diverged(name, "")
        else:
            write_json(run.results, {"accuracy": score(config), "loss": 1.0, "settings": {"command": "train"}})
    return report(str(folder)).parent


def test_the_report_follows_validation_even_when_the_test_set_disagrees(tmp_path):
    def score(config):
        if config.data.validate:
            return {0.1: 0.9, 0.2: 0.8}[config.optim.learning_rate]
        bonus = 0.01 * config.seed**2 * (config.adapter.method == "doran")
        return None if config.adapter.method == "vera" and config.seed else 0.5 + config.optim.learning_rate + bonus

    variants = designs.methods("LoRA", "DoRAN") | {"=$1_<b>|": {"adapter.method": "vera", RATE: Tune(0.2)}}
    tasks = ["vtab:dtd", "vtab:svhn"]
    out = made_up(
        tmp_path, Sweep(Config(workdir="x"), variants, tune={RATE: (0.1, 0.2)}, tasks=tasks, paper="vtab"), score
    )
    header, lora, doran, odd, *papers = table(out / "accuracy.csv")
    low, high = scipy.stats.t.interval(0.95, 2, scale=scipy.stats.sem([0, 1, 4]))
    assert header == ["Method", "Parameters %", "dtd", "svhn", "Average", "Against LoRA"]
    assert lora[1:5] == ["0.50", *["60.0 ± 0.0"] * 3] and doran[5] == f"+1.7 ± {(high - low) / 2:.1f}"
    assert odd[0] == "'=$1_<b>|" and odd[2] == "70.0 (1 of 3 seeds, divergence)"
    assert ["DoRAN (paper)", "0.49", "71.9", "90.3", "81.1", ""] in papers
    assert r"=\$1\_\<b\>\|" in (out / "index.md").read_text()
    assert r"=\$1\_\textless{}b\textgreater{}\textbar{}" in (out / "accuracy.tex").read_text()


def test_all_of_vtab_is_also_reported_by_group(tmp_path):
    sweep = Sweep(Config(workdir="x"), tasks=[f"vtab:{task}" for task in paper.VTAB], seeds=(0,), paper="vtab")
    out = made_up(tmp_path, sweep, lambda config: float(config.data.train[5:] in paper.VTAB_GROUPS["Specialized"]))
    _, ours, *papers = table(out / "accuracy_by_group.csv")
    assert ours[2:6] == ["0.0", "100.0", "0.0", "21.1"]
    assert papers[-1][2:6] == ["81.5", "86.8", "62.0", "74.4"], "The paper's Table 1 has 81.46, 86.78, 61.98 and 74.4."


@pytest.mark.parametrize("path", sorted(tiny.ROOT.glob("configs/sweeps/*.py")), ids=lambda path: path.stem)
def test_each_ready_sweep_expands(path):
    sweep = read_config(str(path), Sweep)
    cells, configs = sweep.expand()
    assert sweep.base.workdir == f"runs/{path.stem}"
    assert len(configs) == sum(len(c.validation + c.test) for cell in cells for c in cell.candidates)
    if path.stem == "table1_vtab":
        assert len(cells) == 8 * 19 and {len(cell.candidates) for cell in cells} == {25}


def test_a_runs_report_has_each_layers_tau_norm_and_gain(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    tiny.doran("report", run)
    moments = tiny.read_rows(run / "layers.jsonl")
    assert [moment["step"] for moment in moments] == [0, 10, 12]
    assert all(own["mean_gain"] == pytest.approx(1) for own in moments[0]["kernels"].values())
    opened, module = load_run(str(run)), "layers_1/attention/v"
    leaves, merged = opened.adapter["kernels"][module], opened.params["layers_1"]["attention"]["v"]["kernel"]
    # A merged column's norm is m n / (n + tau).
    tau, length = np.exp(leaves["log_tau"]), np.linalg.norm(merged, axis=0)
    norms, last = length * tau / (leaves["m"] - length), moments[-1]["kernels"][module]
    expected = [tau, norms.min(), (leaves["m"] / (norms + tau)).mean()]
    np.testing.assert_allclose([last["tau"], last["least_norm"], last["mean_gain"]], expected, rtol=1e-3)
    assert {path.stem for path in (run / "report").glob("*.png")} == {"loss", "tau", "least_norm", "mean_gain"}
    assert page.spreadsheet("-1.5 ± 0.2") == "-1.5 ± 0.2" and page.spreadsheet("-1+cmd") == "'-1+cmd"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The limit is Linux's.")
@pytest.mark.parametrize(("limit", "cleared"), [(10**9, 0), (10, 1)])
def test_a_run_lets_go_of_earlier_programs_before_mappings_run_out(limit, cleared, monkeypatch):
    calls = []
    monkeypatch.setattr("doran_jax.ops.allocator.MOST_MAPPINGS", limit)
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(1))
    with pytest.raises(UserError, match="Give --model"):
        train(Config())
    assert len(calls) == cleared


@pytest.mark.parametrize(("best", "tried"), [(1.0, 3), (8.0, 6), (1 / 4, 5), (2.0**20, 8)])
def test_tuning_walks_to_the_best_rate(best, tried):
    seen = set()
    found = tuning.best_rate(lambda rates: seen.update(rates) or [1 + np.log(r / best) ** 2 for r in rates], 1.0)
    assert (found, len(seen)) == (min(best, 64), tried)


def test_tuning_takes_the_lower_of_tied_rates_and_backs_away_from_divergence():
    assert tuning.best_rate(lambda rates: [{0.5: 1.01, 1: 1.0, 2: 1.5}[r] for r in rates], 1) == 0.5
    assert tuning.best_rate(lambda rates: [1 / r if r <= 0.25 else np.inf for r in rates], 1) == 0.25
    with pytest.raises(UserError, match="Every learning rate"):
        tuning.best_rate(lambda rates: [np.inf] * len(rates), 1)


def test_tune_trains_at_the_rate_that_validates_best_and_resumes(vision_flags, trained, tmp_path):
    command = ["tune", *vision_flags, "--checkpoint-every", 99, "--workdir", tmp_path]
    tiny.doran(*command)
    losses = {}
    for run in tmp_path.glob("tuning/runs/*"):
        rate = json.loads((run / "config.json").read_text())["config"]["optim"]["learning_rate"]
        losses[rate] = json.loads((run / "results.json").read_text())["loss"]
        assert all("/train/" in row["image"] for row in tiny.read_rows(run / "predictions.jsonl"))
    chosen = load_run(str(tmp_path)).task.config.optim.learning_rate
    assert len(losses) >= 3 and losses[chosen] <= 1.02 * min(losses.values())
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.json*")}
    tiny.doran(*command)
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.json*")}
    assert "was not tuned" in tiny.refusal(*command, "--workdir", trained)
