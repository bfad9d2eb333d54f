"""The accelerators' branches, run on the CPU through the back-end record."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

import doran_jax
from doran_jax.models.context import Context
from doran_jax.models.dense import Dense
from doran_jax.models.sampling import Decoding
from doran_jax.ops import backend
from doran_jax.structs import LowRankKernel
from doran_jax.tasks.generation import Generator

CONFIG = doran_jax.AdapterConfig(rank=4, heads=4, targets=("q", "v", "up"))
REALLY_ROUNDED = {"xla_allow_excess_precision": False}


def loss_and_gradient(folder, inputs, dtype, record, config=CONFIG):
    model, base = doran_jax.load_model(str(folder), dtype)
    adapter = tiny.perturbed(jax.jit(doran_jax.init, static_argnums=2)(jax.random.key(0), base, config), scale=0.02)

    def loss(adapter):
        outputs = model.apply({"params": doran_jax.attach(base, adapter, config)}, inputs)
        return -jax.nn.log_softmax(outputs)[..., 3].mean()

    with backend.use(record):
        lowered = jax.jit(jax.value_and_grad(loss), compiler_options=REALLY_ROUNDED).lower(adapter)
    value, gradient = lowered.compile()(adapter)
    return np.asarray(value), np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)]), lowered.as_text()


@pytest.mark.parametrize("family", ["llama", "vit"])
def test_bfloat16_activations_follow_float32(family, request):
    folder = request.getfixturevalue(family)
    inputs = tiny.tokens() if family == "llama" else np.random.default_rng(0).standard_normal((4, 16, 16, 3), "float32")
    exact_loss, exact_gradient, _ = loss_and_gradient(folder, inputs, "float32", backend.CPU)
    loss, gradient, program = loss_and_gradient(folder, inputs, "bfloat16", backend.GPU)
    assert loss.dtype == gradient.dtype == np.float32
    assert loss == pytest.approx(exact_loss, rel=0.01)
    assert np.linalg.norm(gradient - exact_gradient) < 0.05 * np.linalg.norm(exact_gradient)
    assert re.search(r"dot_general.*-> tensor<\d+x48xbf16>", program)
    assert "LayoutConstraint" not in program


@pytest.mark.parametrize("method", ["prefix", "parallel"])
def test_other_methods_keep_the_activations_narrow(method, llama):
    model, base = doran_jax.load_model(str(llama), "bfloat16")
    config = dataclasses.replace(CONFIG, method=method)
    params = doran_jax.attach(base, doran_jax.init(jax.random.key(0), base, config), config)
    context = Context.of_trees(np.arange(24)[None], np.full((1, 24), 24))
    with backend.use(backend.GPU):
        hidden, _ = jax.eval_shape(
            lambda: model.apply({"params": params}, tiny.tokens(1), context, method=model.hidden)
        )
    assert hidden.dtype == jnp.bfloat16


def test_a_gain_below_the_precision_of_bfloat16_still_counts():
    draw = np.random.default_rng(0)
    x, w = jnp.asarray(draw.standard_normal((2, 256, 256)), jnp.bfloat16)
    kernel = LowRankKernel(w, np.zeros((256, 2), "float32"), np.zeros((2, 256), "float32"), jnp.full(256, 1.001))
    with backend.use(backend.GPU):
        y = Dense(256, False, "bfloat16").apply({"params": {"kernel": kernel}}, x)
    exact = np.float64(x) @ np.float64(w)
    assert y.dtype == jnp.bfloat16
    assert (np.float64(y) * exact).sum() / (exact * exact).sum() == pytest.approx(1.001, abs=1e-4)


def test_a_gain_of_zero_has_its_gradient():
    def total(gain):
        kernel = LowRankKernel(jnp.eye(2), jnp.zeros((2, 1)), jnp.zeros((1, 2)), gain)
        return Dense(2, False, "bfloat16").apply({"params": {"kernel": kernel}}, jnp.bfloat16([[3, 5]])).sum()

    np.testing.assert_allclose(jax.grad(total)(jnp.array([0.0, 2.0])), [3, 5])


def test_decoding_is_the_same_without_the_workarounds(llama):
    generator = Generator(*doran_jax.load_model(str(llama)), None, [1], 2)
    expected = generator.tokens(tiny.tokens(), Decoding(6))
    with backend.use(backend.GPU):
        assert generator.tokens(tiny.tokens(), Decoding(6)) == expected


def test_only_ops_knows_the_back_end():
    package = tiny.ROOT / "doran_jax"
    for path in [*package.glob("models/*.py"), *package.glob("training/*.py")]:
        assert not re.search(r"default_backend|platform_dependent|\.platform\b", path.read_text()), path
    for path in package.glob("models/*.py"):
        assert not re.search(r"custom_[vj]", path.read_text()), path
    for path in package.glob("ops/*.py"):
        assert "doran_jax.models" not in path.read_text(), path
