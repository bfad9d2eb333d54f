"""DPO, against TRL."""

import json
import math
import shutil

import datasets
import jax
import numpy as np
import optax
import oracle
import pytest
import tiny
import trl
from tiny import pairs

import doran_jax
from doran_jax import Config
from doran_jax.data.order import Batch
from doran_jax.runs.reference import with_reference
from doran_jax.tasks.registry import make_task
from doran_jax.tasks.training_data import RowShape, TrainingLoss


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def task_for(llama, path, **settings):
    return make_task(Config(model=str(llama)).with_settings({"data.train": str(path)} | settings))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    tiny.write_rows(folder / "train.jsonl", pairs(48))
    tiny.write_rows(folder / "test.jsonl", pairs(16, start=100))
    return folder


def test_loss_margin_and_gradient_match_trl(llama, tmp_path):
    rows = [*pairs(5), pairs(1)[0] | {"rejected": "0?"}]
    theirs = oracle.peft_model(tiny.reference(llama), tmp_path / "adapter", use_dora=True)
    path = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    settings = {"data.train": str(path), "data.template": "plain", "dpo.beta": 0.3, "dtype": "float32"}
    run = doran_jax.runs.loading.open_model(Config(str(llama)).with_settings(settings), str(tmp_path / "adapter"))
    batch = run.task.training_data().batch(np.arange(6), 1, [RowShape(32, 1, 1)], np.ones(1, bool))
    assert 1 < len(batch.micro_batches) < 6
    step = doran_jax.fit(
        TrainingLoss(run.task.loss, (run.model,)),
        with_reference(run.base, run.base, run.layout, None),
        run.adapter,
        tiny.KEEP_GRADIENT,
        lambda step: Batch(batch.micro_batches, {}),
        config=run.adapter_config,
        steps=1,
    )

    options = trl.DPOConfig(tmp_path, beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    trainer = trl.DPOTrainer(
        theirs,
        tiny.reference(llama),
        options,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )
    loss = trainer.compute_loss(theirs.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    assert abs(loss.item() - math.log(2)) > 0.01
    assert step.metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for ours, name in {"margin": "margins", "accuracy": "accuracies", "chosen_reward": "chosen"}.items():
        assert step.metrics[ours] == pytest.approx(trainer._metrics["train"][f"rewards/{name}"][0], abs=1e-4)
    gradient = jax.device_get(optax.tree.get(step.optimizer, "trace"))
    oracle.assert_leaves_match(run, gradient, theirs, lambda parameter: parameter.grad, atol=2e-5)


@pytest.mark.parametrize(
    "changes",
    [["--quantize", "nf4"], ["--adapter.method", "full", "--optim.learning-rate", 0.003]],
    ids=["nf4", "full"],
)
def test_it_starts_at_ln_2_and_learns_a_preference(flags, data, changes, tmp_path):
    tiny.doran("train", *flags, "--data.train", data, "--eval.every", 6, *changes, "--workdir", tmp_path)
    steps, results = tiny.read_rows(tmp_path / "metrics.jsonl"), json.loads((tmp_path / "results.json").read_text())
    assert steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert steps[0]["examples"] == 8
    assert steps[-1]["accuracy"] == steps[-1]["eval_accuracy"] == results["accuracy"] == 1
    margins = np.array([row["margin"] for row in tiny.read_rows(tmp_path / "predictions.jsonl")])
    assert results["loss"] == pytest.approx(np.log1p(np.exp(-margins)).mean(), rel=1e-4)


def test_the_reference_is_the_adapter_that_it_started_from(trained, data, sums, tmp_path):
    start, run = shutil.copytree(trained, tmp_path / "start"), tmp_path / "run"
    flags = ["--init-from", start, "--data.train", data, "--dtype", "float32", "--batch-size", 8, "--steps", 4]
    flags += ["--checkpoint-every", 2, "--optim.learning-rate", 0.02, "--eval.every", 0, "--workdir", run]
    tiny.doran("train", *flags)
    losses, results = tiny.losses(run), json.loads((run / "results.json").read_text())
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)

    def log_likelihood(folder, row, side):
        prompt, whole = (tiny.tokenizer()(row["prompt"] + reply).input_ids for reply in ("", row[side] + "</s>"))
        log_probs = jax.nn.log_softmax(oracle.logits_of(folder, np.pad(whole, (0, 24 - len(whole)))[None])[0])
        return sum(float(log_probs[at - 1, whole[at]]) for at in range(len(prompt), len(whole)))

    row = pairs(1, start=100)[0]
    chosen, rejected = (log_likelihood(run, row, s) - log_likelihood(start, row, s) for s in ("chosen", "rejected"))
    assert tiny.read_rows(run / "predictions.jsonl")[0]["margin"] == pytest.approx(0.1 * (chosen - rejected), abs=1e-4)

    shutil.rmtree(start)
    shutil.rmtree(run / "checkpoints/4")
    tiny.doran("train", *flags)
    assert tiny.losses(run) == losses
    opened = doran_jax.load_run(run)
    assert opened.evaluate().results["margin"] == pytest.approx(results["margin"], abs=1e-5)
    tiny.doran("eval", "--run", run, "--data", sums, "--eval.no-exact-match")
    assert "margin" not in json.loads((run / "results.json").read_text())


SPELLINGS = {
    "strings": {"prompt": "Q", "chosen": "yes", "rejected": "no"},
    "messages": {"prompt": [user("Q")], "chosen": [assistant("yes")], "rejected": [assistant("no")]},
    "conversations": {"chosen": [user("Q"), assistant("yes")], "rejected": [user("Q"), assistant("no")]},
    "repeated prompt": {
        "prompt": "Q",
        "messages": [user("Q"), assistant("yes")],
        "chosen": [user("Q"), assistant("yes")],
        "rejected": [user("Q"), assistant("no")],
    },
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no"},
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_pair(llama, spelling, tmp_path):
    data = task_for(llama, tiny.write_rows(tmp_path / "pairs.jsonl", [SPELLINGS[spelling]])).training_data()
    prompt = "<s><turn>user\nQ<end>\n<turn>assistant\n"
    assert data.first_example() == f"{prompt}⟦yes<end>⟧\nIt is preferred to:\n{prompt}⟦no<end>⟧"
    assert data.lengths.tolist() == [len(tiny.tokenizer()(prompt, add_special_tokens=False).input_ids) + 4 + 3]


def test_a_long_pair_shares_one_shortened_prompt_and_earlier_replies_are_not_compared(llama, tmp_path):
    row = {"prompt": [user("a" * 60), assistant("b"), user("c")], "chosen": "yes" * 5, "rejected": "no"}
    path = tiny.write_rows(
        tmp_path / "pairs.jsonl",
        [row, row | {"prompt": [user("a" * 60)]}, row | {"prompt": [user("a"), assistant("b"), user("c")]}],
    )
    corpus = task_for(llama, path, **{"data.max_length": 64}).training_data().corpus
    for chosen, rejected in ((corpus[index], corpus[index + 1]) for index in (0, 2, 4)):
        assert (chosen.supervised.sum(), rejected.supervised.sum()) == (16, 3)
        assert chosen.tokens[:-16].tolist() == rejected.tokens[:-3].tolist()
        assert len(chosen.tokens) <= 64


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "chosen": "same", "rejected": "same"}, "are the same"),
        ({"prompt": "Q", "chosen": "yes", "rejected": " "}, "rejected is missing"),
        ({"chosen": "yes", "rejected": "no"}, "prompt=YOURS"),
        ({"chosen": [user("A"), assistant("yes")], "rejected": [user("B"), assistant("no")]}, "differ before"),
        (SPELLINGS["conversations"] | {"prompt": "Other"}, "does not have the prompt"),
    ],
)
def test_a_bad_pair_is_named(llama, row, cause, tmp_path):
    path = tiny.write_rows(tmp_path / "pairs.jsonl", [SPELLINGS["strings"], row])
    message = tiny.refusal("plan", "--model", llama, "--data.train", path)
    assert "line 2" in message and cause in message


def test_the_chosen_replies_alone_can_be_taught(llama, data):
    task = task_for(llama, data, **{"data.columns": ("completion=chosen",)})
    assert "preferred" not in task.training_data().first_example()
    assert "'rejected'" in task.data_notes()[0]
