"""`doran_jax.fit` on models, losses and optimizers that are not ours."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from flax import nnx

import doran_jax
from doran_jax import AdapterConfig, Checkpoints, UserError, attach, fit, init, merge
from doran_jax.ops import backend
from doran_jax.training.optimizer import ADAMW

KEY = jax.random.key(0)
CONFIG = AdapterConfig("tau_dora", rank=2, targets=("layers/*",))


class Network(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 3, rngs=rngs)])

    def __call__(self, x):
        return self.layers[1](jnp.tanh(self.layers[0](x)))


def batch_at(step):
    x = np.random.default_rng(step).standard_normal((10, 4), np.float32)
    return {"x": x, "y": x[:, :3], "weight": np.arange(10, dtype=np.float32)}


def loss(params, batch, key):
    errors = jnp.square(merge(params)(batch["x"]) - batch["y"]).sum(1)
    return errors @ batch["weight"], {"weight": batch["weight"].sum(), "large": (errors > 1) @ batch["weight"]}


def fitted(optimizer, model=None, **options):
    model = model or Network()
    return fit(loss, model, init(KEY, model, CONFIG), optimizer, batch_at, config=CONFIG, **{"steps": 6} | options)


@pytest.mark.parametrize("record", [backend.CPU, backend.GPU], ids=["cpu", "running ahead"])
def test_ragged_micro_batches_follow_a_plain_loop(record):
    model, optimizer, seen = Network(), optax.sgd(0.1, momentum=0.9), []
    with backend.use(record):
        hook = lambda progress: seen.append((progress.metrics, jax.device_get(progress.adapter)))  # noqa: E731
        fitted(optimizer, micro_batch_size=4, hooks=[hook])

    @jax.jit
    @jax.value_and_grad
    def mean_loss(adapter, batch):
        return loss(attach(model, adapter, CONFIG), batch, None)[0] / 45

    adapter = init(KEY, model, CONFIG)
    state = optimizer.init(adapter)
    for step, (metrics, theirs) in enumerate(seen, start=1):
        large = loss(attach(model, adapter, CONFIG), batch_at(step), None)[1]["large"] / 45
        value, grads = mean_loss(adapter, batch_at(step))
        updates, state = optimizer.update(grads, state)
        adapter = optax.apply_updates(adapter, updates)
        assert (metrics["loss"], metrics["large"]) == pytest.approx((float(value), float(large)), rel=1e-4)
        tiny.assert_trees_close(theirs, adapter, atol=1e-5)
    assert len(seen) == 6


@pytest.mark.parametrize("method", ["lora", "dora", "doran"])
def test_our_stacked_adamw_follows_optax_kernel_by_kernel(method):
    draw = np.random.default_rng(0)
    base = {
        f"block_{index}": {name: {"kernel": draw.standard_normal((4, 4), np.float32)} for name in ("q", "v", "o")}
        for index in (1, 2, 10)
    }
    config = AdapterConfig(method, rank=2, targets=("q", "v", "o"), heads=2)

    def chained(params, batch, key):
        x = functools.reduce(lambda x, w: jnp.tanh(x @ w), jax.tree.leaves(merge(params)), batch["x"])
        return jnp.square(x - batch["x"]).sum(), {}

    rates = {"learning_rate": 0.01, "weight_decay": 0.5, "clip_norm": 1.0, "tau_rate_factor": 3.0}
    adapter, seen = init(KEY, base, config), []
    options = {"hyperparams": lambda step: rates, "hooks": [lambda run: seen.append(jax.device_get(run.adapter))]}
    run = fit(chained, base, adapter, ADAMW, batch_at, config=config, steps=3, **options)

    is_tau = jax.tree.map_with_path(lambda path, _: path[-1].key == "log_tau", adapter)
    adamw = optax.adamw(0.01, weight_decay=0.5, mask=jax.tree.map(lambda leaf: leaf.ndim > 1, adapter))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adamw, optax.masked(optax.scale(3.0), is_tau))
    gradient = jax.jit(jax.grad(lambda adapter, batch: chained(attach(base, adapter, config), batch, None)[0] / 10))
    state = optimizer.init(adapter)
    for step, ours in enumerate(seen, start=1):
        updates, state = optimizer.update(gradient(adapter, batch_at(step)), state, adapter)
        adapter = optax.apply_updates(adapter, updates)
        tiny.assert_trees_close(ours, adapter, atol=1e-4)
    tiny.assert_trees_close(optax.tree.get(run.optimizer, "mu"), optax.tree.get(state, "mu"), atol=1e-4)


OPTIMIZERS = {
    "no state": optax.sgd(0.1),
    "factored": optax.adafactor(optax.linear_schedule(0.1, 0, 6), min_dim_size_to_factor=2),
    "random and accumulating": optax.MultiSteps(optax.chain(optax.add_noise(0.01, 0.5, KEY), optax.lion(0.01)), 2),
    "told the loss": optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(patience=1)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_resumes_exactly(name, tmp_path):
    def stop_at_three(progress):
        progress.stop = progress.step == 3

    optimizer, steps = OPTIMIZERS[name], []
    assert fitted(optimizer, hooks=[Checkpoints(tmp_path), stop_at_three]).step == 3
    resumed = fitted(optimizer, hooks=[Checkpoints(tmp_path), lambda progress: steps.append(progress.step)])
    assert steps == [4, 5, 6]
    tiny.assert_trees_close(resumed.adapter, fitted(optimizer).adapter)


def test_a_checkpoint_of_something_else_is_refused_and_left_alone(tmp_path):
    hooks = [Checkpoints(tmp_path / "checkpoints")]
    fitted(OPTIMIZERS["no state"], hooks=hooks)
    with pytest.raises(UserError, match="holds another kind of optimizer"):
        fitted(optax.adam(0.1), hooks=hooks)
    with pytest.raises(UserError, match="other base weights"):
        fitted(OPTIMIZERS["no state"], Network(seed=1), hooks=hooks)
    assert [path.name for path in tmp_path.glob("*/[0-9]")] == ["6"]


def test_an_nnx_models_own_dropout_draws_anew_at_each_step():
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Linear(4, 3, rngs=nnx.Rngs(0)))
    adapter, losses = init(KEY, model, CONFIG), []
    hooks = [lambda progress: losses.append(progress.metrics["loss"])]
    fit(loss, model, adapter, optax.sgd(0), lambda step: batch_at(1), config=CONFIG, steps=4, hooks=hooks)
    assert len(set(losses)) == 4


SHARDED = """
import sys; sys.path.insert(0, "tests")
import jax, optax, test_fit
from doran_jax.training import placement
placement.LEAST_SHARDED = 1
run = test_fit.fitted(optax.adam(0.1), mesh={"fsdp": 2})
kernel = run.base.layers[0].kernel[...]
print(run.metrics["loss"], kernel.size // kernel.addressable_data(0).size)
"""


def test_a_users_model_is_sharded():
    value, split = tiny.finish(tiny.spawn(devices=2, code=SHARDED)).split()[-2:]
    assert (float(value), split) == (pytest.approx(fitted(optax.adam(0.1)).metrics["loss"], rel=1e-4), "2")


@pytest.mark.parametrize("form", [lambda model: model, nnx.state, lambda model: nnx.to_pure_dict(nnx.state(model))])
def test_nnx_models_and_states_keep_their_form(form):
    base = form(Network())
    adapter = init(KEY, base, CONFIG)
    assert adapter["kernels"]["layers/1"]["m"].shape == (3,)
    merged = merge(attach(base, adapter, CONFIG))
    assert jax.tree.structure(merged) == jax.tree.structure(base)
    tiny.assert_trees_close(merged, base, atol=1e-6)


AMBIGUOUS = {
    "heads": (nn.DenseGeneral((3, 5), use_bias=False), "value=2", 15),
    "convolution": (nn.Conv(7, (3,), use_bias=False), "value=1", 7),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_ambiguous_output_axes_must_be_named(case):
    layer, setting, outputs = AMBIGUOUS[case]
    base = {"value": layer.init(KEY, jnp.ones((2, 5, 12)))["params"]}
    config = AdapterConfig("dora", targets=("value",))
    with pytest.raises(UserError, match="output_axes"):
        init(KEY, base, config)
    assert init(KEY, base, config.with_given(output_axes=(setting,)))["kernels"]["value"]["m"].size == outputs


@pytest.mark.parametrize(("layers", "bias"), [(3, False), (3, True), (8, True)])
def test_scanned_layers_are_refused(layers, bias):
    stack = {"kernel": jnp.ones((layers, 8, 5))} | ({"bias": jnp.ones((layers, 5))} if bias else {})
    with pytest.raises(UserError, match="scanned layers"):
        init(KEY, {"dense": stack}, AdapterConfig("dora", targets=("dense",)))


def test_flax_attention_needs_no_bias_to_show_its_axes():
    base = nn.MultiHeadDotProductAttention(2, use_bias=False, qkv_features=6).init(KEY, jnp.ones((1, 5, 8)))
    kernels = init(KEY, base, AdapterConfig("dora", targets=("query", "out")))["kernels"]
    assert (kernels["params/query"]["m"].size, kernels["params/out"]["m"].size) == (6, 8)


@pytest.mark.parametrize("method", ["prefix", "parallel"])
def test_methods_that_a_foreign_model_would_ignore_are_refused(method):
    base = {"block": {name: {"kernel": jnp.ones((4, 4))} for name in ("k", "down")}}
    with pytest.raises(UserError, match="acts only in"):
        init(KEY, base, AdapterConfig(method))


@pytest.mark.parametrize("tau", ["learned", "fixed"])
def test_plain_weight_decay_cannot_reach_the_frozen_norms(tau):
    w = np.random.default_rng(0).standard_normal((6, 4), np.float32)
    base, config = {"q": {"kernel": w}}, AdapterConfig("tau_dora", targets=("q",), tau=tau)
    decayed = jax.tree.map(lambda leaf: leaf / 2, init(KEY, base, config))
    leaves, norms = decayed["kernels"]["q"], np.linalg.norm(w, axis=0)
    tau = np.exp(leaves["log_tau"]) if tau == "learned" else 0.1 * norms.mean()
    merged = doran_jax.merge(attach(base, decayed, config))["q"]["kernel"]
    np.testing.assert_allclose(merged, leaves["m"] * w / (norms + tau), rtol=1e-5)
