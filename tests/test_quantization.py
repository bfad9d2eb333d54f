"""A 4-bit or 8-bit base, against bitsandbytes and PEFT. Its models stay in train mode, where it repacks no weight."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import tiny
import torch
import transformers
from oracle import NF4, in_bitsandbytes
from peft.utils.integrations import dequantize_module_weight

import doran_jax
from doran_jax import AdapterConfig
from doran_jax.hub.pretrained import Pretrained
from doran_jax.models.llama import Llama
from doran_jax.models.settings import Compute
from doran_jax.ops import backend
from doran_jax.trees import by_path, is_quantized

FILES = {
    "nf4": (NF4, "float32"),
    "double": (NF4 | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}, "bfloat16"),
    "fp4-partly": ({"load_in_4bit": True, "llm_int8_skip_modules": ["model.layers.1.mlp"]}, "float16"),
}


def assert_same_weights(folder, params, theirs):
    family, merged = Pretrained(str(folder)).family, by_path(jax.jit(doran_jax.merge)(params))
    for path in (path for path in merged if path.endswith("/kernel")):
        module = theirs.get_submodule(family.module_name(path).removesuffix(".weight"))
        expected = dequantize_module_weight(module).detach().to(getattr(torch, merged[path].dtype.name))
        np.testing.assert_array_equal(merged[path].T.astype("f4"), expected.float(), err_msg=path)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Blocks of 64 cross its rows of 40 and 100, and one is cut short. One output is all zeros."""
    folder = tiny.language_model(tmp_path_factory.mktemp("uneven"), hidden_size=40, intermediate_size=100)
    model = tiny.reference(folder)
    model.model.layers[0].mlp.down_proj.weight.data[:2] = 0
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def nf4_run(flags, sums, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nf4") / "run"
    tiny.doran("train", *flags, "--quantize", "nf4", "--workdir", folder)
    return folder


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_our_weights_are_those_of_bitsandbytes(uneven, kind, dtype):
    params = doran_jax.load_model(str(uneven), dtype, quantize=kind)[1]
    assert sum(map(is_quantized, by_path(params).values())) == 14
    theirs = in_bitsandbytes(uneven, NF4 if kind == "nf4" else {"load_in_8bit": True}, dtype)
    assert_same_weights(uneven, params, theirs)


@pytest.mark.parametrize("case", FILES)
def test_its_files_load_as_they_are(uneven, case, tmp_path):
    theirs = in_bitsandbytes(uneven, *FILES[case])
    theirs.save_pretrained(tmp_path)
    params = doran_jax.load_model(str(tmp_path))[1]
    assert_same_weights(tmp_path, params, theirs)
    quantized = [path for path, leaf in by_path(params).items() if is_quantized(leaf)]
    assert len(quantized) == (11 if case == "fp4-partly" else 14)
    planned = by_path(Pretrained(str(tmp_path)).shapes("float32"))
    assert quantized == [path for path, leaf in planned.items() if is_quantized(leaf)]
    if case == "fp4-partly":  # Its head was quantized too.
        np.testing.assert_array_equal(params["unembedding"], dequantize_module_weight(theirs.lm_head).float())
        assert "already in fp4" in tiny.refusal("plan", "--model", tmp_path, "--quantize", "nf4")


@pytest.mark.parametrize("use_dora", [False, True], ids=["qlora", "qdora"])
def test_loss_and_gradient_match_peft(uneven, use_dora, tmp_path):
    theirs = oracle.peft_model(in_bitsandbytes(uneven, NF4), tmp_path, use_dora=use_dora)
    oracle.assert_loss_and_gradient_match(oracle.imported(uneven, tmp_path, quantize="nf4"), theirs)


@pytest.mark.parametrize("method", ["doran", "vera", "parallel"])
def test_step_zero_is_the_quantized_model(llama, method):
    model, base = doran_jax.load_model(str(llama), quantize="int8")
    config = AdapterConfig(method, heads=4)
    params = doran_jax.attach(base, doran_jax.init(jax.random.key(0), base, config), config)
    expected = tiny.logits(model, doran_jax.merge(base), tiny.tokens())
    np.testing.assert_allclose(tiny.logits(model, params, tiny.tokens()), expected, atol=1e-4)


def test_both_exports_reproduce_the_run(nf4_run, llama, tmp_path):
    tokens = tiny.tokens()
    expected = oracle.logits_of(nf4_run, tokens)
    assert np.abs(expected - tiny.torch_logits(in_bitsandbytes(llama, NF4), tokens)).max() > 0.1
    for kind in ("peft", "merged"):
        tiny.doran("export", "--run", nf4_run, "--format", kind, "--out", tmp_path / kind)
    adapted = oracle.run_card(tmp_path / "peft", llama)
    np.testing.assert_allclose(tiny.torch_logits(adapted, tokens), expected, atol=1e-4)
    merged = tiny.reference(tmp_path / "merged")
    np.testing.assert_allclose(tiny.torch_logits(merged, tokens), expected, atol=1e-4)

    run = doran_jax.load_run(nf4_run)
    prompt = torch.tensor(run.task.encoder.prompt_ids(["What is 2 + 2? "])[0])[None]
    greedy = merged.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
    assert run.generate(["What is 2 + 2? "], max_new_tokens=6) == [run.task.generator({}, 1).text(greedy.tolist())]


def test_a_quantized_checkpoint_trains_like_ours_and_merges_into_16_bits(nf4_run, flags, llama, tmp_path):
    in_bitsandbytes(llama, NF4).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    tiny.doran("train", *flags, "--model", tmp_path / "model", "--workdir", tmp_path / "run")
    assert tiny.losses(tmp_path / "run") == pytest.approx(tiny.losses(nf4_run), abs=1e-6)
    tiny.doran("export", "--run", tmp_path / "run", "--format", "merged", "--out", tmp_path / "merged")
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    actual = tiny.torch_logits(tiny.reference(tmp_path / "merged"), tiny.tokens())
    np.testing.assert_allclose(actual, oracle.logits_of(nf4_run, tiny.tokens()), atol=1e-4)


def test_a_run_refuses_another_quantization(nf4_run, trained, flags, sums):
    assert "quantize: was 'nf4', is now None" in tiny.refusal("train", *flags, "--workdir", nf4_run)
    assert "with --quantize nf4" in tiny.refusal("eval", "--run", nf4_run, "--data", sums, "--quantize", "int8")
    assert "without --quantize" in tiny.refusal("generate", "--run", trained, "--prompt", "A", "--quantize", "nf4")
    assert "full cannot" in tiny.refusal("plan", *flags, "--quantize", "nf4", "--adapter.method", "full")


def test_a_vit_is_quantized_like_bitsandbytes(vit):
    model, params = doran_jax.load_model(str(vit), quantize="nf4")
    pixels = np.random.default_rng(0).standard_normal((2, 16, 16, 3), np.float32)
    with torch.no_grad():
        theirs = in_bitsandbytes(vit, NF4, kind=transformers.ViTModel)(torch.tensor(pixels).permute(0, 3, 1, 2))
    np.testing.assert_allclose(tiny.logits(model, params, pixels), theirs.last_hidden_state[:, 0], atol=1e-4)


def test_a_gradient_holds_no_dequantized_copy_of_the_model(tmp_path):
    shape = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(shape | {"num_hidden_layers": 6, "vocab_size": 64}))
    pretrained, config = Pretrained(str(tmp_path), quantize="nf4"), AdapterConfig("tau_dora", 2, targets=("q", "up"))
    model, base = Llama(pretrained.arch, Compute("bfloat16")), pretrained.shapes("bfloat16")

    def loss(adapter, base, tokens):
        return model.apply({"params": doran_jax.attach(base, adapter, config)}, tokens).sum()

    adapter = jax.eval_shape(lambda base: doran_jax.init(jax.random.key(0), base, config), base)
    gradient = jax.jit(jax.grad(loss), compiler_options=backend.CPU.compiler_options)
    program = gradient.lower(adapter, base, jnp.zeros((1, 8), int)).compile()
    in_16_bits = sum(2 * leaf.size for leaf in by_path(base).values())
    assert program.memory_analysis().temp_size_in_bytes < in_16_bits / 4


def test_a_plan_that_does_not_fit_names_the_flag_and_its_memory(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": None}))  # 7B.
    flags = ["plan", "--model", tmp_path, "--device", "rtx4060", "--json"]
    tiny.doran(*flags)
    verdict = json.loads(capsys.readouterr().out)["verdict"]
    tiny.doran(*flags, "--quantize", "nf4")
    figures = json.loads(capsys.readouterr().out)
    assert figures["fits"] and figures["base_parameters"] == 6_738_415_616
    assert "The cheapest change that fits is --quantize nf4." in verdict
    assert float(verdict.split()[-4]) == pytest.approx(figures["bytes_per_device"] / 2**30, rel=0.15)
