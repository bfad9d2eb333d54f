"""`doran train` in one process."""

import json
import math
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import tiny
from etils import epath
from orbax.checkpoint import v1 as ocp
from tensorboardX.proto import event_pb2

import doran_jax
from doran_jax import UserError
from doran_jax.cli.flags import parse_config
from doran_jax.config import OptimConfig
from doran_jax.runs import lock, train
from doran_jax.training.optimizer import hyperparams_at
from doran_jax.trees import by_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_run_folder_holds_what_the_docs_say(trained):
    rows, record = tiny.read_rows(trained / "metrics.jsonl"), json.loads((trained / "config.json").read_text())
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert sum(row["tokens"] for row in rows[:5]) == sum(len(r["prompt"] + r["completion"]) + 2 for r in tiny.sums(40))
    assert all(row["examples"] == 8 and row["seconds"] > 0 for row in rows)
    assert rows[-1]["loss"] < rows[0]["loss"] - 1
    assert (record["format"], record["facts"], record["config"]["adapter"]["dropout"]) == (
        2,
        {"template": "plain"},
        0.05,
    )
    assert "jax" in record["versions"]
    assert sorted(path.name for path in (trained / "checkpoints").iterdir() if path.name.isdigit()) == ["12", "8"]
    assert len(tiny.read_rows(trained / "predictions.jsonl")) == 40


def test_tensorboard_gets_the_losses(trained):
    data, logged = next((trained / "tensorboard").glob("events*")).read_bytes(), []
    while data:
        size = int.from_bytes(data[:8], "little")
        event, data = event_pb2.Event.FromString(data[12 : 12 + size]), data[16 + size :]
        logged += [value.simple_value for value in event.summary.value if value.tag == "loss"]
    assert logged == tiny.losses(trained)


def test_the_step_compiles_once_though_batches_differ(flags, tmp_path, caplog):
    rows = [{"text": "x" * (index % 7) + str(index) * (index % 23 + 1)} for index in range(43)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    caplog.set_level("DEBUG", "jax._src.interpreters.pxla")
    tiny.doran("train", *flags, "--data.train", data, "--compute.rows", 1, "--workdir", tmp_path / "run", "--profile")
    assert caplog.text.count("Compiling jit(micro_step)") == 1
    assert {row["examples"] for row in tiny.read_rows(tmp_path / "run/metrics.jsonl")} == {8, 3}
    assert list((tmp_path / "run/tensorboard").rglob("*.xplane.pb"))


def test_every_trainable_leaf_moves_over_a_bfloat16_base(flags, tmp_path):
    tiny.doran("train", *flags, "--dtype", "bfloat16", "--optim.learning-rate", 1e-4, "--workdir", tmp_path)
    run = doran_jax.load_run(str(tmp_path))
    start = by_path(run.layout.initial_adapter(run.base))
    for path, leaf in by_path(run.adapter).items():
        assert leaf.dtype == np.float32
        assert not np.array_equal(leaf, start[path]), path


def test_one_seed_fixes_the_run(flags, trained, tmp_path):
    for seed in (0, 1):
        tiny.doran("train", *flags, "--seed", seed, "--workdir", tmp_path / str(seed))
    assert tiny.losses(tmp_path / "0") == tiny.losses(trained) != tiny.losses(tmp_path / "1")


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(flags, tmp_path, monkeypatch):
    def spoiled(step, **rest):
        return hyperparams_at(step, **rest) | ({"learning_rate": 1e30} if step == 8 else {})

    monkeypatch.setattr(train, "hyperparams_at", spoiled)
    assert "is not finite" in tiny.refusal("train", *flags, "--workdir", tmp_path)
    assert all(map(math.isfinite, tiny.losses(tmp_path)))
    run = doran_jax.load_run(str(tmp_path))
    assert np.isfinite(tiny.logits(run.model, run.params, tiny.tokens())).all()
    assert max(np.abs(leaf).max() for leaf in by_path(run.adapter).values()) < 100


def test_a_finished_run_is_left_alone(flags, sums, trained):
    before = contents(trained)
    tiny.doran("train", *flags, "--data.eval", sums, "--workdir", trained)
    assert contents(trained) == before


def test_a_finished_run_stays_finished_without_its_checkpoints(flags, sums, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    before = contents(run)
    tiny.doran("train", *flags, "--data.eval", sums, "--workdir", run)
    assert "holds a different run" in tiny.refusal("train", *flags, "--seed", 1, "--workdir", run)
    assert contents(run) == before


def test_other_evaluations_are_never_taken_for_the_runs_result(flags, sums, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("12", "results.json"))
    config = parse_config("train", list(map(str, [*flags, "--data.eval", sums, "--workdir", run])))
    expected = json.loads((trained / "results.json").read_text())
    tiny.doran("eval", "--run", run)
    assert doran_jax.train(config) == expected
    tiny.doran("eval", "--run", run, "--eval.no-exact-match")
    assert doran_jax.train(config) == expected != json.loads((run / "results.json").read_text())
    assert json.loads((run / "earlier/1/results.json").read_text())["settings"]["step"] == 8


def test_a_changed_run_is_refused_with_the_difference(flags, trained, tmp_path):
    before, other_model = contents(trained), tiny.language_model(tmp_path / "other", seed=1)
    other_data = tiny.write_rows(tmp_path / "other.jsonl", tiny.sums(40)[::-1])
    for change, shown in {
        ("--optim.learning-rate", 0.5): "optim.learning_rate: was 0.02, is now 0.5",
        ("--steps", 20): "steps: was 12, is now 20",
        ("--model", other_model): "model.weights: was",
        ("--data.train", other_data): "data.contents: was",
    }.items():
        assert shown in tiny.refusal("train", *flags, *change, "--workdir", trained)
    assert "is not the model that" in tiny.refusal("eval", "--run", trained, "--model", other_model)
    assert contents(trained) == before


def test_a_run_resumes_exactly_after_its_files_move(flags, llama, sums, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("12", "results.json"))
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 1')
    moved = ["--model", shutil.copytree(llama, tmp_path / "model"), "--data.train", shutil.copy(sums, tmp_path)]
    tiny.doran("train", *flags, *moved, "--workdir", run)
    assert tiny.losses(run) == tiny.losses(trained)
    tiny.assert_trees_close(tiny.adapter_of(run), tiny.adapter_of(trained))


def test_two_runs_cannot_share_a_folder(flags, tmp_path):
    with lock.exclusive(epath.Path(tmp_path)):
        assert "Another run is using" in tiny.refusal("train", *flags, "--workdir", tmp_path)


def test_a_buckets_lease_is_refused_while_renewed_and_taken_once_abandoned(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    folder = epath.Path(tmp_path)
    with lock.lease(folder), pytest.raises(UserError, match="Another run"), lock.lease(folder):
        pass
    (folder / ".lease").write_text(json.dumps({"owner": "gone", "renewed": time.time()}))
    with lock.lease(folder):
        assert "gone" not in (folder / ".lease").read_text()


def test_other_folders_and_newer_runs_are_not_touched(flags, llama, trained, tmp_path):
    assert "is not a run folder" in tiny.refusal("train", *flags, "--workdir", llama)
    record = json.loads((trained / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(record | {"format": 99}))
    assert "upgrade doran-jax" in tiny.refusal("eval", "--run", tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--adapter.rank", "-1"], "--adapter.rank must be above 0"),
        (["--optim.learning-rate", "nan"], "--optim.learning-rate must be"),
        (["--adapter.targets", "q_proj"], "Valid: down, gate, k, o, q, up, v"),
        (["--data.eval", "absent.csv"], "absent.csv does not exist"),
        (["--model", "./absent"], "./absent is n"),
        (["--mesh.fsdp", "2"], "does not divide 1 devices"),
        (["--compute.device-memory", "0.5"], "Training needs about"),
        (["--config", "absent.py"], "absent.py does not exist"),
    ],
)
def test_bad_input_is_refused_before_any_step(flags, tmp_path, change, message):
    assert message in tiny.refusal("train", *flags, *change, "--workdir", tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_an_unknown_flag_is_named(flags, capsys):
    tiny.refusal("train", *flags, "--adapter.rnak", 4)
    assert "--adapter.rnak" in capsys.readouterr().err


def test_shortened_rows_are_counted_aloud(flags, tmp_path, capsys):
    tiny.doran("plan", *flags, "--data.max-length", 21)
    too_long = sum(len(row["prompt"] + row["completion"]) + 2 > 21 for row in tiny.sums(40))
    assert f"In {too_long} rows, the middle of the prompt is cut" in capsys.readouterr().out


def test_flags_override_the_config_file():
    config = parse_config(
        "train", ["--config", str(tiny.ROOT / "configs/quickstart.py"), "--epochs", "2", "--adapter.rank=5"]
    )
    assert (config.steps, config.epochs, config.adapter.rank, config.data.train) == (None, 2, 5, "builtin:bookings")


def test_numbers_in_a_config_take_their_fields_type():
    config = doran_jax.Config(steps=1e3, seed=np.int64(3), optim=OptimConfig(learning_rate=np.float32(0.5)))
    assert json.dumps([config.steps, config.seed, config.optim.learning_rate]) == "[1000, 3, 0.5]"
    for settings in ({"steps": 2.5}, {"epochs": "3"}):
        with pytest.raises(UserError, match=r"must be a (whole )?number"):
            doran_jax.Config(**settings)


def test_help_imports_no_array_library():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", tiny.ROOT / "train.py", "--help"], capture_output=True, text=True
    )
    assert "--optim.learning-rate" in shown.stdout
    assert not {"jax", "numpy", "transformers"} & {line.split("|")[-1].strip() for line in shown.stderr.splitlines()}


def test_schedules():
    def rates(steps, **settings):
        return [hyperparams_at(s + 1, steps, OptimConfig(1, **settings))["learning_rate"] for s in range(steps)]

    assert rates(6, schedule="linear", warmup_steps=2) == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates(3, schedule="cosine") == pytest.approx([1, 0.75, 0.25])
    assert (rates(50).index(1), rates(5000).index(1)) == (4, 99)


def test_a_checkpoint_is_the_adapters_size_and_a_run_holds_one_base(trained):
    run = doran_jax.load_run(str(trained), dtype="bfloat16")
    stored = ocp.load_checkpointables(trained / "checkpoints/12")
    assert stored["adapter"].keys() == by_path(run.adapter).keys()
    assert sum(leaf.size for leaf in stored["optimizer"].values()) == 2 * doran_jax.count_trainable(run.adapter) + 1
    in_use = {leaf.unsafe_buffer_pointer() for leaf in by_path(run.params).values()}
    assert all(leaf.unsafe_buffer_pointer() in in_use for leaf in by_path(run.base).values())
