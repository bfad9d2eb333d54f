"""Training, exports and imports against real PEFT and transformers."""

import json

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from oracle import assert_leaves_match, imported, peft_model

import doran_jax
from doran_jax import UserError
from doran_jax.data.order import Batch
from doran_jax.data.text.example import Example
from doran_jax.data.text.packing import pack
from doran_jax.hub import merged
from doran_jax.tasks.language import LanguageTask
from doran_jax.tasks.training_data import MicroRows, TrainingLoss
from doran_jax.training.optimizer import ADAMW
from doran_jax.trees import split_rows


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_outputs_gradients_and_twenty_steps_match_peft(use_dora, tmp_path):
    folder = tiny.language_model(tmp_path / "model", attention_bias=True, mlp_bias=True)
    theirs = peft_model(tiny.reference(folder), tmp_path / "adapter", use_dora=use_dora)
    run, (model, base) = imported(folder, tmp_path / "adapter"), doran_jax.load_model(str(folder))
    params = doran_jax.attach(base, run.adapter, run.adapter_config)
    np.testing.assert_allclose(
        tiny.logits(model, params, tiny.tokens()), tiny.torch_logits(theirs, tiny.tokens()), atol=1e-4
    )

    trained = [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim == ndim], "weight_decay": 0.1 * (ndim - 1)} for ndim in (1, 2)]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)

    def micro_batches(step):
        return split_rows(pack([Example(row, np.arange(16) > 0) for row in tiny.tokens(4, 16, seed=step)], 32).rows, 1)

    ours = []
    final = doran_jax.fit(
        TrainingLoss(LanguageTask.loss, (model,)),
        base,
        run.adapter,
        ADAMW,
        lambda step: Batch([MicroRows(rows, 0) for rows in micro_batches(step - 1)], {}),
        config=run.adapter_config,
        steps=20,
        hyperparams=lambda step: {"learning_rate": 3e-3, "weight_decay": 0.1, "clip_norm": 0.5},
        hooks=[lambda progress: ours.append(progress.metrics["loss"])],
    )
    for step in range(20):
        tokens = tiny.tokens(4, 16, seed=step)
        loss = theirs(torch.tensor(tokens), labels=torch.tensor(tokens)).loss
        loss.backward()
        if step == 0:
            gradient = tiny.loss_and_gradient(model, base, run.adapter, run.adapter_config, micro_batches(0))[1]
            assert_leaves_match(run, gradient, theirs, lambda parameter: parameter.grad, atol=1e-5)
        assert torch.nn.utils.clip_grad_norm_(trained, 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
        assert ours[step] == pytest.approx(loss.item(), abs=1e-4)
    assert_leaves_match(run, final.adapter, theirs, lambda parameter: parameter, atol=1e-4)


def test_rslora_on_some_layers_is_imported(llama, tmp_path):
    theirs = peft_model(tiny.reference(llama), tmp_path, use_dora=True, use_rslora=True, layers_to_transform=[1])
    run = imported(llama, tmp_path)
    np.testing.assert_allclose(
        tiny.logits(run.model, run.params, tiny.tokens()), tiny.torch_logits(theirs, tiny.tokens()), atol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
    ],
)
def test_peft_options_that_we_lack_are_refused_by_name(llama, tmp_path, options, named):
    peft_model(tiny.reference(llama), tmp_path, **options)
    with pytest.raises(UserError, match=named):
        imported(llama, tmp_path)


EXPORTED = {
    "doran": ({}, []),
    "kan-generator": ({}, ["--adapter.generator", "kan"]),
    "lora": ({}, ["--adapter.method", "lora", "--adapter.targets", "layers_1/attention/q", "up"]),
    "token-rows": ({}, ["--adapter.tokens", 1, 30, 4]),
    "tied-token-rows": ({"tie_word_embeddings": True}, ["--adapter.tokens", 1, 30, 4]),
    "tied-llama3-trained-in-bfloat16": (
        {
            "tie_word_embeddings": True,
            "attention_bias": True,
            "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | {"original_max_position_embeddings": 64},
        },
        ["--dtype", "bfloat16", "--adapter.targets", "q", "v", "down"],
    ),
}


@pytest.mark.parametrize("case", EXPORTED)
def test_both_exports_reproduce_a_runs_logits(case, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(merged, "SHARD_BYTES", 40_000)
    folder, tokens = tiny.language_model(tmp_path / "model", **EXPORTED[case][0]), tiny.tokens()
    tiny.doran("train", *flags, "--model", folder, "--workdir", tmp_path / "run", *EXPORTED[case][1])
    run = doran_jax.load_run(str(tmp_path / "run"), dtype="float32")
    expected = tiny.logits(run.model, run.params, tokens)
    assert np.abs(expected - tiny.torch_logits(tiny.reference(folder), tokens)).max() > 0.1
    for kind in ("peft", "merged"):
        tiny.doran("export", "--run", tmp_path / "run", "--format", kind, "--out", tmp_path / kind)

    adapted = peft.PeftModel.from_pretrained(tiny.reference(folder), tmp_path / "peft", strict_adapter_check="error")
    np.testing.assert_allclose(tiny.torch_logits(adapted, tokens), expected, atol=1e-4)
    np.testing.assert_allclose(tiny.torch_logits(tiny.reference(tmp_path / "merged"), tokens), expected, atol=1e-4)
    by_transformers = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "peft")
    by_pipeline = transformers.pipeline("text-generation", str(tmp_path / "peft")).model
    for model in (by_transformers, by_pipeline):
        np.testing.assert_allclose(tiny.torch_logits(model.eval(), tokens), expected, atol=1e-4)
    again = imported(folder, tmp_path / "peft")
    np.testing.assert_allclose(tiny.logits(again.model, again.params, tokens), expected, atol=1e-4)
    assert len(list((tmp_path / "merged").glob("*.safetensors"))) > 1


def test_a_merged_chat_model_stops_where_it_was_taught_to(flags, tmp_path):
    tiny.doran("train", *flags, "--steps", 1, "--data.template", "chat", "--workdir", tmp_path / "run")
    tiny.doran(
        "export", "--run", tmp_path / "run", "--format", "merged", "--out", tmp_path / "out", "--dtype", "bfloat16"
    )
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.CHAT_TEMPLATE
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (model.generation_config.eos_token_id, model.dtype) == ([3, 1], torch.bfloat16)


def test_an_export_answers_in_its_runs_template(trained, llama, tmp_path, capsys):
    """The base model has a chat template, which would otherwise be the default."""
    for kind in ("peft", "merged"):
        tiny.doran("export", "--run", trained, "--format", kind, "--out", tmp_path / kind)
    capsys.readouterr()
    answers = []
    for subject in (
        ["--run", trained],
        ["--model", tmp_path / "merged"],
        ["--model", llama, "--peft", tmp_path / "peft"],
    ):
        tiny.doran("generate", *subject, "--dtype", "float32", "--prompt", "What is 1 + 4? ", "--max-new-tokens", 16)
        answers.append(capsys.readouterr().out)
    assert len(set(answers)) == 1


def test_export_overwrites_nothing(trained, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "is not empty" in tiny.refusal("export", "--run", trained, "--format", "merged", "--out", tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == {}
