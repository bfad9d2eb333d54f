"""Every family of models, against transformers and PEFT."""

import json

import jax
import numpy as np
import oracle
import pytest
import safetensors.numpy
import tiny
import torch
import transformers
from PIL import Image
from tiny import PROMPTS, STOPS

import doran_jax
from doran_jax import Config, UserError, load_model
from doran_jax.hub.pretrained import Pretrained
from doran_jax.models.sampling import Decoding
from doran_jax.runs.loading import open_model
from doran_jax.tasks.generation import Generator
from doran_jax.tasks.label_scoring import label_log_probs

SMALL_IDS = {"pad_token_id": 0}
UNTIED = {"tie_word_embeddings": False}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 6, "sliding_window_pattern": 2}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
QWEN = {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 12, "full_attention_interval": 2}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
PHI = {"kind": "phi3", "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE} | SMALL_IDS
PHI |= {"original_max_position_embeddings": 36, "max_position_embeddings": 512}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 50.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

FAMILIES = {
    "gemma3": {"kind": "gemma3", "text_config": GEMMA | UNTIED, "vision_config": SIGLIP | {"image_size": 32}} | UNTIED,
    "smollm3": {"kind": "smollm3", "no_rope_layers": [1, 0], "rope_parameters": YARN} | SMALL_IDS,
    "phi3": PHI,
    "qwen3_5": {"kind": "qwen3_5", "text_config": QWEN, "vision_config": QWEN_VISION},
}
WINDOWED = {
    "mistral": {"kind": "mistral", "sliding_window": 7},
    "qwen2": {"kind": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
}
SHAPES = {
    "llama": {},
    "multi-head": {"num_key_value_heads": 4, "tie_word_embeddings": True},
    "one-key-head": {"num_key_value_heads": 1, "head_dim": 12},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "linear-rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3-rope": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 128}, "rope_theta": 500.0},
    "sharded-float16": {"shard_size": "20KB", "dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "qwen3": {"kind": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "untruncated-yarn": {"kind": "qwen3", "rope_parameters": YARN | {"truncate": False, "attention_factor": 1.3}},
    "gemma3_text": GEMMA | {"kind": "gemma3_text", "num_key_value_heads": 1, "attention_bias": True},
    "smollm3-window": {"kind": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5}
    | SMALL_IDS,
    "phi3-short": PHI | {"original_max_position_embeddings": 80, "tie_word_embeddings": True},
    "phi3-window": {"kind": "phi3", "sliding_window": 9, "num_key_value_heads": 4} | SMALL_IDS,
    "qwen3_5_text": QWEN
    | {"kind": "qwen3_5_text", "linear_num_value_heads": 2, "linear_conv_kernel_dim": 3, "tie_word_embeddings": True},
}
EVERY = FAMILIES | WINDOWED | SHAPES


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda name: root / name if (root / name).exists() else tiny.language_model(root / name, **EVERY[name])


def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@pytest.mark.parametrize("name", EVERY)
def test_logits(name, model_of):
    folder, tokens = model_of(name), tiny.tokens(length=80)
    expected = tiny.torch_logits(reference(folder), tokens)
    np.testing.assert_allclose(tiny.logits(*load_model(str(folder)), tokens), expected, atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_loss_and_gradient(name, model_of, tmp_path):
    """The rows cross a segment and chunks of the delta rule, and mix examples on either side of LongRoPE's switch."""
    targets = r"(?!.*vision).*\.(\w+_proj|in_proj_qkv|in_proj_z)"
    theirs = oracle.peft_model(reference(model_of(name)), tmp_path, use_dora=True, target_modules=targets)
    oracle.assert_loss_and_gradient_match(oracle.imported(model_of(name), tmp_path), theirs, 1e-4, (150, 36, 37, 70))


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("name", FAMILIES | WINDOWED)
def test_generation_token_for_token(name, beams, model_of):
    generator = Generator(*load_model(str(model_of(name))), None, STOPS, 9)
    decoding, prompts = Decoding(max_new_tokens=14, beams=beams), PROMPTS
    if name == "phi3" and beams > 1:
        with pytest.raises(UserError, match="cannot pass 36 tokens"):
            generator.tokens(prompts, decoding)
        prompts = [prompt for prompt in prompts if len(prompt) != 33]
    assert generator.tokens(prompts, decoding) == tiny.torch_continuations(reference(model_of(name)), prompts, beams)


@pytest.mark.parametrize("name", ["phi3", "qwen3_5"])
def test_chat_and_labels_where_no_prefix_is_shared(name, model_of):
    run = open_model(Config(model=str(model_of(name)), dtype="float32"), None)
    chat = run.chat(max_length=128, max_new_tokens=5)
    for question in ("Hi", "More"):
        reply = "".join(chat.reply(question))
    assert [reply] == run.generate([chat.messages[:-1]], max_new_tokens=5)

    prompt, labels, totals = PROMPTS[5], [[7, 8], [7, 9, 10, 11, 12]], []
    for label in labels:
        log_probs = torch.tensor(tiny.torch_logits(reference(model_of(name)), [prompt + label])[0]).log_softmax(-1)
        totals.append(sum(log_probs[len(prompt) - 1 + at, token] for at, token in enumerate(label)))
    actual = label_log_probs(run.model, run.base, [np.array(prompt)], labels)
    np.testing.assert_allclose(actual[0], torch.stack(totals).log_softmax(0), atol=1e-4)


@pytest.fixture(scope="module")
def nf4_runs(flags, model_of, tmp_path_factory):
    """Each family trained on a mesh of four, in another process, and on one device."""
    root = tmp_path_factory.mktemp("runs")
    short = [*flags, "--quantize=nf4", "--steps=3", "--adapter.dropout=0", "--adapter.targets", "q", "v", "gate", "o"]
    commands = {name: [*map(str, short), f"--model={model_of(name)}"] for name in FAMILIES}
    on_mesh = [
        [*each, "--mesh.fsdp=2", "--mesh.tensor=2", f"--workdir={root / name}-mesh"] for name, each in commands.items()
    ]
    process = tiny.spawn(json.dumps(on_mesh), devices=4, code=tiny.TRAIN_EACH)
    for name, command in commands.items():
        tiny.doran("train", *command, "--workdir", root / name)
    tiny.finish(process)
    return root


@pytest.mark.parametrize("name", FAMILIES)
def test_it_trains_sharded_in_nf4_and_both_exports_reproduce_it(name, nf4_runs, model_of, tmp_path):
    run, tokens = nf4_runs / name, tiny.tokens()
    np.testing.assert_allclose(tiny.losses(nf4_runs / f"{name}-mesh"), tiny.losses(run), atol=1e-4)
    expected = oracle.logits_of(run, tokens)
    assert np.abs(expected - tiny.torch_logits(oracle.in_bitsandbytes(model_of(name), oracle.NF4), tokens)).max() > 0.1
    for kind in ("peft", "merged"):
        tiny.doran("export", "--run", run, "--format", kind, "--out", tmp_path / kind)
        exported = oracle.run_card(tmp_path / kind, model_of(name))
        np.testing.assert_allclose(tiny.torch_logits(exported, tokens), expected, atol=1e-4)
    before, after = (
        safetensors.numpy.load_file(each / "model.safetensors") for each in (model_of(name), tmp_path / "merged")
    )
    assert before.keys() == after.keys()


def test_a_fused_checkpoint_in_4_bits_is_split(model_of, tmp_path):
    theirs = oracle.in_bitsandbytes(model_of("phi3"), oracle.NF4)
    theirs.save_pretrained(tmp_path)
    actual = tiny.logits(*doran_jax.load_model(str(tmp_path)), tiny.tokens())
    np.testing.assert_allclose(actual, tiny.torch_logits(theirs, tiny.tokens()), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"hidden_activation": "gelu"}),
        ("phi3", {"resid_pdrop": 0.1}),
        ("smollm3", {"hidden_act": "relu"}),
        ("qwen3_5_text", {"attn_output_gate": False}),
        ("qwen3", {"rope_parameters": YARN | {"mscale": 0.7}}),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(kind, settings, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | settings))
    with pytest.raises(UserError, match="mscale" if kind == "qwen3" else next(iter(settings))):
        Pretrained(str(tmp_path))


@pytest.mark.parametrize("swiglu", [False, True], ids=["gelu", "swiglu"])
def test_dinov2_with_its_preprocessing_gradient_and_exports(swiglu, vision_flags, photos, tmp_path, monkeypatch):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 20, "patch_size": 4}
    config = transformers.Dinov2Config(**shape, mlp_ratio=2, use_swiglu_ffn=swiglu)
    backbone, folder = tiny.randomise(transformers.Dinov2Model(config), seed=0).eval(), tmp_path / "model"
    backbone.save_pretrained(folder)
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 15}, crop_size={"height": 12, "width": 12})
    processor.save_pretrained(folder)
    changes = ["--model", folder, "--steps", 3, "--eval.every", 0, "--adapter.targets", "q", "v", "up", "down"]
    tiny.doran("train", *vision_flags, *changes, *["--quantize", "nf4"] * swiglu, "--workdir", tmp_path / "run")

    monkeypatch.chdir(tmp_path)
    Image.open(photos / "test/red/0.png").save("image.jpg")
    pixels = processor(Image.open("image.jpg"), return_tensors="pt").pixel_values
    hidden = backbone(pixels).last_hidden_state.detach()
    features = tiny.logits(*load_model(str(folder)), pixels.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(features, torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1), atol=1e-4)

    run = doran_jax.load_run("run")
    for kind in ("merged", "peft"):
        tiny.doran("export", "--run", "run", "--format", kind, "--out", kind)
        exported = oracle.run_card(tmp_path / kind, folder)
        probability = tiny.torch_logits(exported, pixels)
        assert torch.tensor(probability).softmax(1).max() == pytest.approx(
            run.predict(["image.jpg"])[0]["probability"], abs=1e-4
        )

    if not swiglu:
        again = oracle.imported(folder, "peft")

        def first_logit(adapter, base):
            params = doran_jax.attach(base, adapter, again.adapter_config)
            return again.model.apply({"params": params}, pixels.permute(0, 2, 3, 1).numpy())[0, 0]

        exported.requires_grad_()(pixels).logits[0, 0].backward()
        gradient = jax.jit(jax.grad(first_logit))(again.adapter, again.base)
        oracle.assert_leaves_match(again, gradient, exported, lambda parameter: parameter.grad, atol=1e-4)
