"""All eight methods on both model families, and the baselines against independent references."""

import shutil
from typing import get_args

import jax
import numpy as np
import pytest
import tiny
import torch
import transformers

import doran_jax
from doran_jax.config import Method
from doran_jax.models.sampling import Decoding
from doran_jax.tasks.generation import Generator


@pytest.fixture(scope="module")
def final_losses():
    return set()


@pytest.mark.parametrize("family", ["flags", "vision_flags"])
@pytest.mark.parametrize("method", get_args(Method))
def test_it_learns_resumes_exactly_and_answers(method, family, request, photos, final_losses, tmp_path, capsys):
    command, whole = (
        ["train", *request.getfixturevalue(family), "--adapter.method", method, "--data.eval", "None"],
        tmp_path / "whole",
    )
    command += ["--optim.learning-rate", {"full": 0.003, "vera": 0.2}.get(method, 0.02)]
    tiny.doran(*command, "--workdir", whole)
    losses = tiny.losses(whole)
    assert np.mean(losses[-4:]) < np.mean(losses[:4]) - 0.1
    assert losses[-1] not in final_losses, "Two methods gave the same run."
    final_losses.add(losses[-1])

    resumed = shutil.copytree(whole, tmp_path / "resumed", ignore=shutil.ignore_patterns("12"))
    tiny.doran(*command, "--workdir", resumed)
    assert tiny.losses(resumed) == losses
    run = doran_jax.load_run(str(whole))
    tiny.assert_trees_close(tiny.adapter_of(resumed), run.adapter)

    if family == "flags":
        # Cached decoding must agree with the plain forward pass.
        prompt = tiny.tokens(1, 9)[0].tolist()
        (made,) = Generator(run.model, run.params, None, [271], 1).tokens([prompt], Decoding(max_new_tokens=5))
        assert tiny.logits(run.model, run.params, np.array([prompt + made]))[0, 8:-1].argmax(-1).tolist() == made
    else:
        capsys.readouterr()
        tiny.doran("predict", "--run", whole, photos / "test/red/0.png")
        assert capsys.readouterr().out.split("\t")[1] == "red"

    for kind in ("peft", "merged"):
        export = ["export", "--run", whole, "--format", kind, "--out", tmp_path / kind]
        if method in ("prefix", "parallel") or (method, kind) == ("full", "peft"):
            assert ("use --format merged" if method == "full" else "no exact export") in tiny.refusal(*export)
            assert not (tmp_path / kind).exists()
        elif family == "flags" and method in ("vera", "full"):
            tiny.doran(*export)
            theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / kind)
            expected = tiny.logits(run.model, run.params, tiny.tokens())
            np.testing.assert_allclose(tiny.torch_logits(theirs, tiny.tokens()), expected, atol=1e-4)


def adapted(llama, method):
    (model, base), config = doran_jax.load_model(str(llama)), doran_jax.AdapterConfig(method=method, rank=3, alpha=6)
    fresh = doran_jax.init(jax.random.key(0), base, config)
    moved = jax.device_get(tiny.perturbed(fresh, scale=0.5))
    return moved, *(
        tiny.logits(model, doran_jax.attach(base, adapter, config), tiny.tokens(1)) for adapter in (fresh, moved)
    )


def test_a_prefix_is_a_key_value_cache_that_shifts_no_position(llama):
    adapter, _, ours = adapted(llama, "prefix")
    cache = transformers.DynamicCache()
    for layer in range(2):
        prefix = adapter["prefixes"][f"layers_{layer}/attention"]
        cache.update(
            *(torch.tensor(prefix[name]).reshape(1, 3, 2, 8).transpose(1, 2) for name in ("keys", "values")), layer
        )
    theirs = tiny.reference(llama)(
        torch.tensor(tiny.tokens(1)), past_key_values=cache, position_ids=torch.arange(24)[None]
    )
    np.testing.assert_allclose(ours, theirs.logits.detach(), atol=1e-4)


def test_the_parallel_adapter_starts_silent_and_adds_a_bottleneck_to_each_mlp(llama):
    (adapter, at_start, ours), theirs = adapted(llama, "parallel"), tiny.reference(llama)
    np.testing.assert_allclose(at_start, tiny.torch_logits(theirs, tiny.tokens(1)), atol=1e-4)
    for index, layer in enumerate(theirs.model.layers):
        w = jax.tree.map(torch.tensor, adapter["bottlenecks"][f"layers_{index}/mlp"])
        layer.mlp.register_forward_hook(
            lambda _, x, y, w=w: y + 2 * ((x[0] @ w["down"] + w["down_bias"]).relu() @ w["up"] + w["up_bias"])
        )
    np.testing.assert_allclose(ours, tiny.torch_logits(theirs, tiny.tokens(1)), atol=1e-4)


def test_vera_scales_slices_of_one_frozen_pair(llama):
    (adapter, _, ours), theirs = adapted(llama, "vera"), tiny.reference(llama)
    a, b = adapter["projections"]["frozen_a"], adapter["projections"]["frozen_b"]
    for module, own in adapter["scales"].items():
        weight = getattr(theirs.model.layers[int(module[7])].self_attn, f"{module[-1]}_proj").weight
        weight.data += torch.tensor(
            a @ np.diag(own["rank_scale"]) @ b[:, : len(weight)] @ np.diag(own["output_scale"])
        ).T
    np.testing.assert_allclose(ours, tiny.torch_logits(theirs, tiny.tokens(1)), atol=1e-4)
