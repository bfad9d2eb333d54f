import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny

import doran_jax
from doran_jax import AdapterConfig, UserError, attach, init, merge
from doran_jax.adapters.norm import norms_of
from doran_jax.models.dense import Dense, dropout
from doran_jax.structs import LowRankKernel
from doran_jax.trees import by_path

KEY = jax.random.key(0)
EVERY_TARGET = ("q", "k", "v", "o", "gate", "up", "down")
SETTINGS = [
    {"method": "lora"},
    {"method": "dora"},
    {"method": "tau_dora"},
    {"method": "doran"},
    {"method": "doran", "tau": "none"},
    {"method": "doran", "tau": "fixed"},
    {"method": "doran", "generator": "kan"},
    {"method": "vera"},
]
each_method = pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "-".join(settings.values()))


def config_for(**settings):
    return AdapterConfig(**{"rank": 3, "alpha": 5, "heads": 4, "targets": EVERY_TARGET} | settings)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    folder = tmp_path_factory.mktemp("biased")
    return doran_jax.load_model(
        str(tiny.language_model(folder, num_hidden_layers=1, attention_bias=True, mlp_bias=True))
    )


@each_method
def test_step_zero_is_the_base_model(biased, settings):
    (model, base), config = biased, config_for(**settings)
    params = attach(base, init(KEY, base, config), config)
    np.testing.assert_allclose(
        tiny.logits(model, params, tiny.tokens()), tiny.logits(model, base, tiny.tokens()), atol=1e-5
    )


@each_method
def test_factored_path_equals_the_merged_one(biased, settings):
    (model, base), config = biased, config_for(**settings)
    adapter = tiny.perturbed(init(KEY, base, config))

    def loss_through(finish):
        def loss(adapter):
            return jnp.sin(model.apply({"params": finish(attach(base, adapter, config))}, tiny.tokens())).mean()

        return jax.jit(jax.value_and_grad(loss))(adapter)

    tiny.assert_trees_close(loss_through(lambda params: params), loss_through(merge), rtol=1e-3, atol=1e-6)


def products(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from products(inner)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradient_has_no_product_of_a_kernels_shape(llama, dtype):
    (model, base), config = doran_jax.load_model(str(llama), dtype), config_for()
    kernels = {leaf.shape[::side] for leaf in jax.tree.leaves(base) if leaf.ndim == 2 for side in (1, -1)}

    def traced(finish):
        loss = lambda adapter: model.apply({"params": finish(attach(base, adapter, config))}, tiny.tokens(1, 7)).sum()  # noqa: E731
        return list(products(jax.make_jaxpr(jax.grad(loss))(init(KEY, base, config)).jaxpr))

    factored = traced(lambda params: params)
    assert not kernels & {product.outvars[0].aval.shape for product in factored}
    assert kernels & {product.outvars[0].aval.shape for product in traced(merge)}
    # No CPU shows the rounding that an accelerator gives float32 operands by default.
    for product in factored:
        assert product.invars[0].aval.dtype == product.invars[1].aval.dtype
        assert product.invars[0].aval.dtype == jnp.bfloat16 or "HIGHEST" in str(product.params["precision"])


def test_hypernetworks_follow_the_formula_with_grouped_values(biased):
    (_, base), config = biased, config_for(targets=("q", "v"))
    adapter = jax.device_get(tiny.perturbed(init(KEY, base, config)))
    trunk, params = adapter["hypernetworks"]["layers_0/attention"], attach(base, adapter, config)
    act = lambda x: np.where(x > 0, x, 0.01 * x)  # noqa: E731
    codes = act(trunk["b_embedding"] @ trunk["w1b"])
    for name, head_codes in {"q": codes, "v": [(codes[0] + codes[1]) / 2, (codes[2] + codes[3]) / 2]}.items():
        leaves, kernel = (
            adapter["kernels"][f"layers_0/attention/{name}"],
            params["layers_0"]["attention"][name]["kernel"],
        )
        b = np.hstack([(code @ leaves["w2b"]).reshape(3, 8) for code in head_codes])
        np.testing.assert_allclose(kernel.a, leaves["w2a"] @ act(trunk["w1a"] @ trunk["a_embedding"]), atol=1e-6)
        np.testing.assert_allclose(kernel.b, b * 5 / 3, atol=1e-6)


def test_the_kan_generator_is_a_chebyshev_layer_and_starts_at_the_same_scale():
    base = {"q": {"kernel": np.ones((6, 8), np.float32)}}
    config = config_for(targets=("q",), generator="kan")
    start = init(KEY, base, config)
    np.testing.assert_allclose(attach(base, start, config)["q"]["kernel"].a, start["kernels"]["q"]["w2a"], rtol=0.1)
    adapter = jax.device_get(tiny.perturbed(start))
    trunk = adapter["hypernetworks"]["."]
    features = np.polynomial.chebyshev.chebvander(np.tanh(8 * trunk["b_embedding"]), 3)[..., 1:]
    codes = np.einsum("hpk,pkj->hj", features, trunk["w1b"]) / (64 * 3) ** 0.5
    b = np.hstack([(code @ adapter["kernels"]["q"]["w2b"]).reshape(3, 2) for code in codes])
    np.testing.assert_allclose(attach(base, adapter, config)["q"]["kernel"].b, b * 5 / 3, atol=1e-6)


def test_tau_starts_at_a_share_of_the_mean_column_norm():
    w = np.random.default_rng(0).standard_normal((6, 4), np.float32)
    leaves = init(KEY, {"q": {"kernel": w}}, config_for(targets=("q",), tau_init=0.3))["kernels"]["q"]
    np.testing.assert_allclose(np.exp(leaves["log_tau"]), 0.3 * np.linalg.norm(w, axis=0).mean(), rtol=1e-6)


def test_norms_of_a_bfloat16_kernel_have_float32_accuracy():
    draw = np.random.default_rng(0)
    w = jnp.asarray(draw.standard_normal((64, 24)), jnp.bfloat16)
    a, b = draw.standard_normal((64, 4), np.float32), draw.standard_normal((4, 24), np.float32)
    ours = jax.value_and_grad(lambda a: norms_of(LowRankKernel(w, a, b)).sum())(a)
    dense = jax.value_and_grad(lambda a: jnp.linalg.norm(w.astype(jnp.float32) + a @ b, axis=0).sum())(a)
    tiny.assert_trees_close(ours, dense, rtol=1e-5, atol=1e-5)


def test_merge_rounds_once():
    w = jnp.asarray(np.random.default_rng(0).standard_normal((16, 8)), jnp.bfloat16)
    base, config = {"q": {"kernel": w}}, config_for(targets=("q",))
    params = attach(base, tiny.perturbed(init(KEY, base, config)), config)
    kernel = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params["q"]["kernel"])
    assert (merge(params)["q"]["kernel"] == ((kernel.w + kernel.a @ kernel.b) * kernel.gain).astype(w.dtype)).all()


@each_method
@pytest.mark.parametrize("zeroed", [1, 4])
def test_zero_columns_stay_finite(settings, zeroed):
    base, config = {"q": {"kernel": jnp.ones((6, 4)).at[:, :zeroed].set(0)}}, config_for(targets=("q",), **settings)
    loss = lambda adapter: merge(attach(base, adapter, config))["q"]["kernel"].sum()  # noqa: E731
    value, gradient = jax.value_and_grad(loss)(init(KEY, base, config))
    assert value == pytest.approx(6 * (4 - zeroed))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


class Foreign(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (3,), name="conv")(x)
        x = nn.MultiHeadDotProductAttention(2, name="attention")(x)
        return nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.normal(1), (None, None)), name="head")(x)


def test_any_flax_model_trains_as_one_masked_tree():
    model, x = Foreign(), jax.random.normal(KEY, (4, 5, 2))
    base = nn.unbox(boxed := model.init(KEY, x))
    config = config_for(targets=("conv", "attention/*", "head"), shared=("query", "value"), heads=2, tau="fixed")
    start = {"base": base, "adapter": init(KEY, boxed, config)}
    assert start["adapter"]["kernels"]["params/attention/query"]["m"].shape == (8,)
    optimizer = doran_jax.freeze(optax.adamw(0.02, weight_decay=0.1, mask=doran_jax.decay_mask))

    @jax.jit
    def step(tree, state):
        loss = lambda tree: jnp.square(model.apply(merge(attach(**tree, config=config)), x)).mean()  # noqa: E731
        value, gradient = jax.value_and_grad(loss)(tree)
        updates, state = optimizer.update(gradient, state, tree)
        return optax.apply_updates(tree, updates), state, value

    tree, state, values = start, optimizer.init(start), []
    for _ in range(10):
        tree, state, value = step(tree, state)
        values.append(value)
    assert values[0] == pytest.approx(float(jnp.square(model.apply(base, x)).mean()), rel=1e-5)
    assert values[-1] < values[0] / 2
    for path, leaf in by_path(tree).items():
        assert (leaf == by_path(start)[path]).all() == (path.startswith("base/") or "frozen_" in path), path
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) == 2 * doran_jax.count_trainable(start) + 1


def test_magnitude_and_tau_get_no_weight_decay(biased):
    decayed = by_path(doran_jax.decay_mask(init(KEY, biased[1], config_for())))
    assert {path.rpartition("/")[2] for path in decayed if not decayed[path]} == {"m", "log_tau"}


def test_dropout_touches_only_the_low_rank_branch_and_only_with_a_key():
    layer, x = Dense(4, True, "float32"), jnp.ones((50, 6))
    base, config = {"q": layer.init(KEY, x)["params"]}, config_for(targets=("q",), dropout=0.5)
    fresh = init(KEY, base, config)
    run = lambda adapter, key: layer.apply({"params": attach(base, adapter, config, key)["q"]}, x)  # noqa: E731
    np.testing.assert_array_equal(run(fresh, KEY), run(fresh, None))
    assert np.ptp(run(tiny.perturbed(fresh), None), axis=0).max() < 1e-6
    assert np.ptp(run(tiny.perturbed(fresh), KEY), axis=0).min() > 1e-3


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_dropout_masks_are_unbiased_and_independent(rate):
    first, second = (np.asarray(dropout(jnp.ones((1024, 512)), rate, s)) for s in jax.random.bits(KEY, (2, 2)))
    assert (first == 0).mean() == pytest.approx(rate, abs=0.003)
    assert first.mean() == pytest.approx(1, abs=0.005)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.006


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ("q", "query")}, "'query' matches no kernel. Valid: down, gate, k, o, q, up, v"),
        ({"targets": ("up", "down")}, "no hypernetwork to build"),
        ({"heads": None}, "needs AdapterConfig.heads"),
        ({"heads": 5}, "does not divide"),
        ({"rank": -1}, "--adapter.rank must be above 0"),
        ({"method": "dorra"}, "--adapter.method is 'dorra'"),
        ({"targets": "q"}, "takes a tuple"),
    ],
)
def test_bad_settings_are_named(biased, settings, message):
    with pytest.raises(UserError, match=message):
        init(KEY, biased[1], config_for(**settings))


def test_an_adapter_for_another_tree_is_refused(biased):
    config = config_for()
    with pytest.raises(UserError, match="does not fit this base model"):
        attach({"other": biased[1]}, init(KEY, biased[1], config), config)


def test_from_one_seed_each_method_ends_at_different_weights():
    draw = np.random.default_rng(0)
    base, wanted = {"q": {"kernel": draw.standard_normal((6, 8), np.float32)}}, draw.standard_normal((6, 8))

    def trained(config):
        def weight(adapter):
            return merge(attach(base, adapter, config))["q"]["kernel"]

        def step(_, adapter):
            gradient = jax.grad(lambda adapter: jnp.square(weight(adapter) - wanted).mean())(adapter)
            return jax.tree.map(lambda leaf, slope: leaf - 0.1 * slope, adapter, gradient)

        return jax.jit(lambda: weight(jax.lax.fori_loop(0, 20, step, init(KEY, base, config))))()

    ends = [trained(config_for(targets=("q",), **settings)) for settings in SETTINGS]
    assert all(np.abs(first - second).max() > 1e-5 for first, second in itertools.combinations(ends, 2))
