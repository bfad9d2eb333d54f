"""What is scored and exported is what was trained, and neither damage nor a crash passes unseen."""

import json
import shutil
import time

import jax
import numpy as np
import pytest
import safetensors.numpy
import tiny
import transformers
from etils import epath

import doran_jax
from doran_jax import UserError, config, defaults
from doran_jax.cli.flags import parse_config
from doran_jax.models.dense import Dense
from doran_jax.models.sampling import Decoding
from doran_jax.runs import lock
from doran_jax.runs.folder import RunFolder
from doran_jax.tasks import generation, packed_text
from doran_jax.tasks.generation import Generator
from doran_jax.training import cluster


def results(run):
    return json.loads((run / "results.json").read_text())


def test_train_first_says_what_it_will_do(flags, tmp_path, capsys):
    tiny.doran("train", *flags, "--workdir", tmp_path)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("1 x cpu", "What is 0 + 0? ", "⟦0", "Nothing will be evaluated"))


def test_a_small_update_survives_scoring_and_export(flags, sums, tmp_path):
    model, run = tiny.language_model(tmp_path / "model", dtype="bfloat16"), tmp_path / "run"
    scored = ["--data.eval", sums, "--eval.no-exact-match", "--eval.every", 0, "--dtype", "bfloat16"]
    tiny.doran("train", *flags, *scored, "--model", model, "--optim.learning-rate", 1e-4, "--workdir", run)
    kernel = doran_jax.load_run(run).params["layers_0"]["attention"]["q"]["kernel"]
    opened, tokens = doran_jax.load_run(run, dtype="float32"), tiny.tokens(8)
    untrained = tiny.torch_logits(tiny.reference(model), tokens)
    exact = tiny.logits(opened.model, opened.params, tokens) - untrained

    # Applied to the identity, a projection gives back the weights that it is scored with.
    scored = Dense(32, False, "bfloat16").apply({"params": {"kernel": kernel}}, np.eye(32, dtype=np.float32))
    trained, base = (tree["layers_0"]["attention"]["q"]["kernel"] for tree in (opened.params, opened.base))
    assert np.linalg.norm(scored - trained) < 0.02 * np.linalg.norm(trained - base)

    tiny.doran("export", "--run", run, "--format", "merged", "--out", tmp_path / "merged")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert np.linalg.norm(tiny.torch_logits(exported, tokens) - untrained - exact) < 0.01 * np.linalg.norm(exact)
    tiny.doran("eval", "--model", tmp_path / "merged", "--data", sums, "--eval.no-exact-match", "--workdir", tmp_path)
    assert results(tmp_path)["settings"]["dtype"] == "float32"
    assert "would round away" in tiny.refusal("train", "--model", tmp_path / "merged", "--data.train", sums)


def test_a_large_update_is_exported_in_the_bases_type(flags, tmp_path):
    model = tiny.language_model(tmp_path / "model", dtype="bfloat16")
    tiny.doran("train", *flags, "--model", model, "--workdir", tmp_path / "run")
    tiny.doran("export", "--run", tmp_path / "run", "--format", "merged", "--out", tmp_path / "merged")
    assert json.loads((tmp_path / "merged/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize("fault", ["equal", "zero"])
def test_a_model_learns_to_stop_at_a_token_that_its_base_never_trained(fault, flags, llama, tmp_path):
    model, run = shutil.copytree(llama, tmp_path / "model"), tmp_path / "run"
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name][[2, 3]] = tensors[name][2] * (fault == "equal")
    safetensors.numpy.save_file(tensors, model / "model.safetensors", {"format": "pt"})
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"completion": "7"} for row in tiny.sums(8)])
    changes = ["--model", model, "--data.train", data, "--data.template", "chat", "--steps", 40]
    tiny.doran("train", *flags, *changes, "--adapter.targets", "q", "v", "down", "--workdir", run)
    opened = doran_jax.load_run(run)
    assert opened.adapter_config.tokens == (2, 3)
    (answer,) = opened.generate(["What is 1 + 1? "], max_new_tokens=5)
    assert (answer, answer.cut) == ("7", False)


def flip_a_bit(path, at):
    contents = bytearray(path.read_bytes())
    contents[at(contents)] ^= 4
    path.write_bytes(contents)


@pytest.mark.parametrize("part", ["adapter", "optimizer", "metadata"])
def test_a_flipped_bit_is_noticed_and_the_checkpoint_before_is_used(part, flags, sums, trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("results.json"))
    if part == "metadata":
        flip_a_bit(run / "checkpoints/12/_CHECKPOINT_METADATA", lambda text: text.index(b'"best_step": ') + 14)
    else:
        largest = max((run / "checkpoints/12" / part).glob("ocdbt*/d/*"), key=lambda path: path.stat().st_size)
        flip_a_bit(largest, lambda contents: len(contents) // 3)
    if part != "optimizer":
        assert "12 is damaged" in tiny.refusal("export", "--run", run, "--format", "peft", "--out", tmp_path / "out")
    tiny.doran("train", *flags, "--data.eval", sums, "--workdir", run)
    printed = capsys.readouterr()
    assert "12 is damaged" in printed.err and "Resuming after step 8" in printed.out
    tiny.assert_trees_close(tiny.adapter_of(run), tiny.adapter_of(trained))


def test_a_later_evaluation_is_not_the_result_of_a_run_that_had_none(flags, sums, tmp_path):
    tiny.doran("train", *flags, "--workdir", tmp_path)
    tiny.doran("eval", "--run", tmp_path, "--data", sums, "--eval.no-exact-match")
    assert doran_jax.train(parse_config("train", list(map(str, [*flags, "--workdir", tmp_path])))) is None
    tiny.doran("report", tmp_path)
    assert "Held-out" not in (tmp_path / "report/summary.csv").read_text()


def test_a_crash_in_decoding_keeps_the_loss_and_the_work_done(flags, sums, trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("results.json", "predictions.jsonl"))
    command, calls = ["train", *flags, "--data.eval", sums, "--workdir", run], []

    def second_call_fails(*arguments, decode=Generator._decode):
        calls.append(arguments)
        if len(calls) == 2:
            raise MemoryError
        return decode(*arguments)

    monkeypatch.setattr(Generator, "_decode", second_call_fails)
    assert "out of memory" in tiny.refusal(*command)
    assert (results(run)["loss"], results(run)["unfinished"]) == (results(trained)["loss"], True)
    monkeypatch.delattr(packed_text, "score_batches")
    tiny.doran(*command)
    assert len(calls) == 3 and results(run) == results(trained)
    assert (run / "predictions.jsonl").read_text() == (trained / "predictions.jsonl").read_text()
    assert not [*run.glob("earlier"), *run.glob("evaluating*")]


def test_long_answers_are_decoded_only_on_request_and_each_within_its_own_budget(llama, tmp_path):
    rows = [{"prompt": f"{size}?", "completion": "x" * size} for size in (1, 100, 110)]
    command = [
        "eval",
        "--model",
        llama,
        "--data",
        tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "--workdir",
        tmp_path,
    ]
    tiny.doran(*command, "--dtype", "float32")
    assert "accuracy" not in results(tmp_path)
    tiny.doran(*command, "--dtype", "float32", "--eval.exact-match")
    short = tiny.read_rows(tmp_path / "predictions.jsonl")[0]
    assert short["cut"] and len(short["prediction"]) <= 16 and results(tmp_path)["cut"] > 0


def test_decoding_takes_fewer_prompts_where_memory_is_short(llama, monkeypatch):
    (model, params), sizes = doran_jax.load_model(str(llama)), []
    prompts, decoding = [tiny.tokens(1, 9, seed)[0] for seed in range(4)], Decoding(4)
    roomy = Generator(model, params, None, [1], 4).tokens(prompts, decoding)
    decode = generation.decode
    monkeypatch.setattr(generation, "decode", lambda *a: sizes.append(a[4].size) or decode(*a))
    assert Generator(model, params, None, [1], 4, capacity=1).tokens(prompts, decoding) == roomy
    assert sizes == [1] * 4


def test_a_resumed_run_keeps_the_defaults_that_it_started_with(flags, trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("12", "results.json"))
    for_text = defaults.for_text

    def later(given, *model):
        return for_text(given.with_given(optim=given.optim.with_defaults(schedule="constant")), *model)

    monkeypatch.setattr(defaults, "for_text", later)
    tiny.doran("train", *flags, "--workdir", run)
    assert tiny.losses(run) == tiny.losses(trained)


def test_a_second_evaluation_needs_no_empty_folder(tmp_path, monkeypatch):
    """A flat bucket has none to rename a file into."""
    folder = RunFolder(str(tmp_path))
    monkeypatch.setattr(type(folder.path), "rename", None)
    for loss in (1, 2):
        folder.write_evaluation({"loss": loss}, [])
    assert (results(tmp_path / "earlier/1"), results(tmp_path)) == ({"loss": 1}, {"loss": 2})


def test_a_lease_outlives_a_failed_write_and_notices_a_new_owner(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.04)
    writes, write_json = [], lock.write_json

    def second_write_fails(path, value):
        writes.append(value)
        if len(writes) == 2:
            raise OSError("503")
        write_json(path, {"owner": "another"} if len(writes) == 4 else value)

    monkeypatch.setattr(lock, "write_json", second_write_fails)
    with pytest.raises(UserError, match="taken over"), lock.lease(epath.Path(tmp_path)) as check:
        for _ in range(1000):
            time.sleep(0.01)
            check()
    assert len(writes) == 4 and "another" in (tmp_path / ".lease").read_text()


@pytest.mark.parametrize(("address", "bound"), [("node7:1234", None), ("127.0.0.1:1234", "127.0.0.1:1234")])
def test_what_a_process_of_a_cluster_tells_jax(address, bound, monkeypatch):
    told, settings = {}, {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *given, **named: told.update(named, given=given))
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    cluster.start(config.ClusterConfig(coordinator=address, processes=2, process_id=1, local_devices=(3,)))
    assert (told["given"], told["coordinator_bind_address"]) == ((address, 2, 1, (3,)), bound)
    assert told["cluster_detection_method"] == "deactivate" and "jax_compilation_cache_dir" not in settings


@pytest.mark.parametrize(
    ("count", "given", "expected"),
    [
        (320, {}, (8, 3)),
        (1000, {}, (16, 3)),
        (10_003, {}, (32, 1)),
        (100, {"data.fraction": 0.01}, (32, 1)),
        (320, {"batch_size": 5, "epochs": 0.5}, (5, 0.5)),
    ],
)
def test_batch_size_and_epochs_follow_the_amount_of_text(count, given, expected):
    sized = defaults.for_examples(config.Config().with_settings(given), count, is_text=True)
    assert (sized.batch_size, sized.epochs) == expected


@pytest.mark.parametrize(("width", "rate"), [(576, 4e-3), (4096, 2e-4)])
def test_the_default_rate_joins_the_measured_one_to_the_published_one(width, rate):
    assert defaults.for_text(config.Config(), width, 8, on_pairs=False).optim.learning_rate == rate
