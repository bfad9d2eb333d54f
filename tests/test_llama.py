"""LLaMA's loading, sampling and trained token rows. `test_families.py` has its logits."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import torch
from tiny import PROMPTS, STOPS

from doran_jax import UserError, load_model
from doran_jax.hub.pretrained import Pretrained
from doran_jax.models.context import Context
from doran_jax.models.decode import decode
from doran_jax.models.llama import Llama
from doran_jax.models.sampling import Decoding
from doran_jax.models.settings import Compute
from doran_jax.ops.cross_entropy import target_log_probs
from doran_jax.structs import TrainedRows
from doran_jax.tasks.generation import Generator
from doran_jax.trees import by_path


def edited(folder, tmp_path, **settings):
    copy = shutil.copytree(folder, tmp_path / "model")
    config = json.loads((copy / "config.json").read_text()) | settings
    (copy / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return copy


def test_a_transformers_4_config_and_long_rows(llama, tmp_path):
    folder = edited(
        llama, tmp_path, rope_parameters=None, rope_theta=300.0, rope_scaling={"type": "linear", "factor": 2.0}
    )
    tokens = tiny.tokens(1, 500)
    expected = tiny.torch_logits(tiny.reference(folder), tokens)
    np.testing.assert_allclose(tiny.logits(*load_model(str(folder)), tokens), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, "model_type 'gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ({"hidden_act": "gelu", "hidden_activation": "gelu"}, "hidden_act to 'gelu'"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type to 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"quantized \(gptq\)"),
        ({"intermediate_size": 50}, "config.json implies"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(llama, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        load_model(str(edited(llama, tmp_path, **settings)))


def test_damaged_or_pickled_weights_are_refused(llama, tmp_path):
    weights = edited(llama, tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model.safetensors is missing, cut short"):
        load_model(str(weights.parent))
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(UserError, match="never loaded"):
        load_model(str(weights.parent))


@pytest.mark.parametrize("beams", [1, 4])
def test_generation_matches_transformers_at_any_batch_size(llama, beams):
    expected = tiny.torch_continuations(tiny.reference(llama), PROMPTS, beams)
    for batch_size in (1, 5, 9):
        generator = Generator(*load_model(str(llama)), None, STOPS, batch_size)
        assert generator.tokens(PROMPTS, Decoding(max_new_tokens=14, beams=beams)) == expected


def test_sampling_follows_the_truncated_distribution(llama):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    scores = torch.tensor(tiny.torch_logits(tiny.reference(llama), PROMPTS[:1])[:, -1]) / 0.7
    expected = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(10)(None, scores)).softmax(-1)[0].numpy()
    generator = Generator(*load_model(str(llama)), None, STOPS, 1000)
    drawn = generator.tokens(PROMPTS[:1] * 3000, Decoding(max_new_tokens=1, temperature=0.7, top_k=10, top_p=0.8))
    shares = np.bincount(np.ravel(drawn), minlength=len(expected)) / 3000
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.03)


def test_samples_depend_on_the_seed_and_not_on_the_batch_size(llama):
    def sample(batch_size, seed):
        generator = Generator(*load_model(str(llama)), None, STOPS, batch_size)
        return generator.tokens([PROMPTS[0], PROMPTS[2], PROMPTS[4]], Decoding(8, temperature=1.0), seed)

    assert sample(3, seed=1) == sample(1, seed=1) != sample(3, seed=2)


@pytest.mark.parametrize(("quantize", "depth"), [(None, 2), ("nf4", 4), ("int8", 4)])
def test_decoding_one_prompt_makes_no_wider_copy_of_the_weights(quantize, depth, tmp_path):
    """A few quantized kernels are always being dequantized, so those models need more layers to show it."""
    shape = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(
        json.dumps(shape | {"num_hidden_layers": depth, "num_key_value_heads": 2, "vocab_size": 272})
    )
    pretrained = Pretrained(str(tmp_path), quantize=quantize)
    model, params = Llama(pretrained.arch, Compute("bfloat16")), pretrained.shapes("bfloat16")
    forest, ends = (np.zeros((1, 64), np.int32),) * 3, np.zeros((1, 1), np.int32)
    program = decode.lower(
        model, Decoding(4), params, forest, ends, np.zeros((1, 1, 2), np.uint32), ends, np.int32([1])
    )
    weights = sum(2 * leaf.size for leaf in by_path(params).values())
    assert program.compile().memory_analysis().temp_size_in_bytes < weights / 2


def next_token_loss(model, params, tokens):
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    context = Context.of_trees(positions, np.full(tokens.shape, tokens.shape[1]))
    hidden, _ = model.apply({"params": params}, tokens, context, method=model.hidden)
    count, table = jnp.int32(tokens.shape[1] - 1), model.unembedding(params)
    return -target_log_probs(hidden[:, :-1], table, tokens[:, 1:], count, model.compute.dtype).mean()


@pytest.mark.parametrize("tied", [False, True])
def test_trained_rows_act_as_the_table_that_holds_them(tied, tmp_path):
    folder = tiny.language_model(tmp_path, vocab_size=1500, tie_word_embeddings=tied, num_hidden_layers=1)
    (model, params), reference = load_model(str(folder)), tiny.reference(folder)
    ids, tokens = (1400, 2, 700), np.array([[5, 2, 9, 1400, 2, 1023, 1024, 1499, 600]])
    tables = {"embedding": reference.model.embed_tokens.weight} | (
        {} if tied else {"unembedding": reference.lm_head.weight}
    )
    rows = dict(zip(tables, np.random.default_rng(0).standard_normal((2, 3, 32), np.float32), strict=False))
    for name, table in tables.items():
        table.data[list(ids)] = torch.tensor(rows[name])
    expected = reference(torch.tensor(tokens), labels=torch.tensor(tokens))
    expected.loss.backward()

    def with_rows(rows):
        return params | {name: TrainedRows(params[name], rows[name], ids) for name in rows}

    loss, gradient = jax.jit(jax.value_and_grad(lambda rows: next_token_loss(model, with_rows(rows), tokens)))(rows)
    assert loss == pytest.approx(expected.loss.item(), abs=1e-5)
    tiny.assert_trees_close(
        gradient, {name: table.grad[list(ids)].numpy() for name, table in tables.items()}, atol=1e-5
    )
    np.testing.assert_allclose(tiny.logits(model, with_rows(rows), tokens), expected.logits.detach(), atol=1e-4)


def test_trained_rows_need_nothing_of_the_size_of_the_table(llama):
    model, params = load_model(str(llama), "bfloat16")
    model = model.clone(arch=dataclasses.replace(model.arch, vocabulary=500_000, tied=True))
    table = jax.ShapeDtypeStruct((500_000, 32), jnp.bfloat16)

    def loss(rows, table):
        return next_token_loss(model, params | {"embedding": TrainedRows(table, rows, (2, 3))}, tiny.tokens())

    program = jax.jit(jax.grad(loss)).lower(np.zeros((2, 32), np.float32), table).compile()
    assert program.memory_analysis().temp_size_in_bytes < 500_000 * 32 / 4
