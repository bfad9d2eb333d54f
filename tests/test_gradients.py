"""Section 3.2 of the paper, checked with jax.grad in float64 through the public transform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from doran_jax import AdapterConfig, attach, init, merge

pytestmark = pytest.mark.usefixtures("float64")


class Problem:
    """With a = I and alpha = r, `b` is a free full-rank update, so dL/db is the paper's dL/dW'."""

    def __init__(self, seed, **settings):
        draw = np.random.default_rng(seed)
        inputs, outputs = draw.integers(2, 12, 2)
        self.w0, self.b, self.upstream = draw.standard_normal((3, inputs, outputs))
        self.m, self.tau = draw.uniform(0.5, 2, outputs), draw.uniform(0.1, 3)
        self.config = AdapterConfig(**{"method": "tau_dora", "rank": int(inputs), "targets": ("layer",)} | settings)

    @property
    def adapted(self):
        return self.w0 + self.b

    @property
    def n(self):
        return np.linalg.norm(self.adapted, axis=0)

    @property
    def parallel(self):
        return (self.upstream * self.adapted).sum(0) / self.n**2 * self.adapted

    def weight(self, b, m, tau):
        base = {"layer": {"kernel": jnp.asarray(self.w0)}}
        adapter = init(jax.random.key(0), base, self.config)
        leaves = adapter["kernels"]["layer"]
        leaves |= {"a": jnp.eye(len(b)), "b": b, "m": m} | ({"log_tau": jnp.log(tau)} if "log_tau" in leaves else {})
        return merge(attach(base, adapter, self.config))["layer"]["kernel"]

    def gradients(self):
        loss = lambda *leaves: (self.weight(*leaves) * self.upstream).sum()  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1, 2)))(self.b, self.m, self.tau)


seeds = pytest.mark.parametrize("seed", range(4))


@seeds
def test_weight_and_gradients_follow_the_papers_formulas(seed):
    p = Problem(seed)
    d_weight, d_m, d_tau = p.gradients()
    overlap = (p.upstream * p.adapted).sum(0)
    orthogonal_part = p.m / (p.n + p.tau) * (p.upstream - p.parallel)
    parallel_part = p.m * p.tau / (p.n + p.tau) ** 2 * p.parallel
    np.testing.assert_allclose(p.weight(p.b, p.m, p.tau), p.m * p.adapted / (p.n + p.tau), atol=1e-12)
    np.testing.assert_allclose(d_weight, orthogonal_part + parallel_part, atol=1e-12)
    np.testing.assert_allclose(d_m, overlap / (p.n + p.tau), atol=1e-12)
    np.testing.assert_allclose(d_tau, -(p.m * overlap / (p.n + p.tau) ** 2).sum(), atol=1e-12)


@seeds
def test_small_tau_is_dora_whose_gradient_is_orthogonal(seed):
    p, dora = Problem(seed), Problem(seed, method="dora", detach_norm=False)
    p.tau = 1e-12
    np.testing.assert_allclose(p.gradients()[0], dora.gradients()[0], atol=1e-9)
    np.testing.assert_allclose((dora.gradients()[0] * dora.adapted).sum(0), 0, atol=1e-12)


@seeds
def test_large_tau_is_lora_rescaled(seed):
    p = Problem(seed)
    p.tau = 1e10
    np.testing.assert_allclose(p.weight(p.b, p.m, p.tau) * p.tau, p.m * p.adapted, atol=1e-7)
    np.testing.assert_allclose(p.gradients()[0] * p.tau, p.m * p.upstream, atol=1e-7)


@seeds
def test_gradient_stays_bounded_where_doras_explodes(seed):
    p, dora = Problem(seed), Problem(seed, method="dora", detach_norm=False)
    for problem in (p, dora):
        problem.w0, problem.b = problem.w0 * 1e-8, problem.b * 1e-8
    bound = p.m / p.tau * np.linalg.norm(p.upstream, axis=0)
    assert (np.linalg.norm(p.gradients()[0], axis=0) <= bound).all()
    assert np.linalg.norm(dora.gradients()[0]) > 1e5 * bound.max()


@pytest.mark.parametrize("settings", [{"method": "dora"}, {"detach_norm": True}])
def test_a_detached_norm_is_a_constant_but_tau_still_learns(settings):
    p = Problem(0, **settings)
    tau = 0 if p.config.method == "dora" else p.tau
    d_weight, _, d_tau = p.gradients()
    np.testing.assert_allclose(d_weight, p.m / (p.n + tau) * p.upstream, atol=1e-12)
    assert (d_tau != 0) == (tau != 0)
