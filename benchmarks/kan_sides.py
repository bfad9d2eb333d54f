"""One side of benchmarks/kan.py. It prints a list of (seconds, error) as JSON."""

import contextlib
import dataclasses
import itertools
import json
import os
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

from doran_jax.kan import PROBLEMS, Training, fitting, regression, solving
from doran_jax.kan.collocation import boundary_points, conditions, even_points, natural_units
from doran_jax.kan.levenberg import LeastSquares, blas_threads, levenberg_marquardt
from doran_jax.kan.model import Scaling

HEAT = PROBLEMS["heat"]
MLP_WIDTH = 18
"""Two hidden layers of this width have about as many parameters as a KAN of width 24."""


def samples(problem, seed):
    """Training inputs and targets, then test ones."""
    draw = np.random.default_rng(seed)
    if problem == "heat":
        x = draw.uniform(0, 1, (4000, 2))
        return None, None, x, HEAT.evaluate("solution", x)
    x = draw.uniform(-1, 1, (2000, 2))
    y = np.exp(np.sin(np.pi * x[:, 0]) + x[:, 1] ** 2)
    return x[:1000], y[:1000], x[1000:], y[1000:]


def error(problem, predicted, true):
    """Relative L2 for the PDE, and RMSE for the function."""
    return float(np.linalg.norm(predicted - true) / (np.linalg.norm(true) if problem == "heat" else len(true) ** 0.5))


def mlp(layers, x):
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return (x @ layers[-1][0] + layers[-1][1])[..., 0]


def mlp_miss(layers, point):
    value = mlp(layers, point.x)
    if point.operator is not None:
        h, g, l = point.operator  # noqa: E741
        slope = jax.jacfwd(mlp, 1)
        value = -(h * jax.jacfwd(slope, 1)(layers, point.x)).sum() - g @ slope(layers, point.x) - l * value
    return point.weight * (value - point.target)


@jax.jit
def mlp_jacobian(layers, points):
    parts = jax.tree.leaves(jax.vmap(jax.grad(mlp_miss), (None, 0))(layers, points))
    return jnp.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def kan_side(side, problem, _, seed):
    """With default settings. `kan.solve` is timed as a whole, and `kan.fit` is watched step by step."""
    x, y, test_x, test_y = samples(problem, seed)
    settings, start, history = Training(seed=seed), time.perf_counter(), []
    if problem == "heat":
        model = solving.solve(dataclasses.replace(HEAT, boundary=HEAT.solution, solution=None), training=settings).model
        return [(time.perf_counter() - start, error(problem, model(test_x), test_y))]

    def watched(*arguments):
        for step in levenberg_marquardt(*arguments):
            history.append((time.perf_counter() - start, step.params))
            yield step

    regression.levenberg_marquardt = watched
    model = fitting.fit(x, y, (test_x, test_y), training=settings).model

    def predict(params):
        piece = model.pieces[0]._replace(network=model.network.clone(width=len(params["c"])), params=params)
        return dataclasses.replace(model, pieces=[piece])(test_x)

    return [(seconds, error(problem, predict(params), test_y)) for seconds, params in history]


def mlp_side(side, problem, _, seed):
    """200 steps of our Levenberg-Marquardt."""
    x, y, test_x, test_y = samples(problem, seed)
    start, draw = time.perf_counter(), np.random.default_rng(seed)
    shapes = itertools.pairwise([2, MLP_WIDTH, MLP_WIDTH, 1])
    layers = [(draw.standard_normal((m, n)) / m**0.5, 0.1 * draw.standard_normal(n)) for m, n in shapes]
    if problem == "heat":
        places = even_points(solving.INTERIOR_PER_DIMENSION, 2), boundary_points(solving.BOUNDARY_PER_DIMENSION, 2)
        scaling, unit = natural_units(HEAT, *places)
        points = conditions(HEAT, scaling, *places, unit)
    else:
        scaling = Scaling.of(x, y)
        points = scaling.points(x, y)
    least_squares = LeastSquares(jax.jit(jax.vmap(mlp_miss, (None, 0))), mlp_jacobian)
    with blas_threads(len(points.x), MLP_WIDTH**2):
        path = levenberg_marquardt(least_squares, layers, points, 200, 0)
        history = [(time.perf_counter() - start, step.params) for step in path]
    predictions = ((s, mlp(params, scaling.inputs(test_x)) * scaling.scale + scaling.shift) for s, params in history)
    return [(seconds, error(problem, predicted, test_y)) for seconds, predicted in predictions]


def jaxkan(side, problem, limit, seed):
    """The network of jaxKAN's physics-informed tutorial, with the steps in a compiled loop."""
    import optax
    from flax import nnx
    from jaxkan.models.KAN import KAN
    from jaxkan.models.utils import get_adam, get_lbfgs

    *_, test_x, test_y = samples(problem, seed)
    start = time.perf_counter()
    inside = (even_points(solving.INTERIOR_PER_DIMENSION, 2) + 1) / 2
    outside = (boundary_points(solving.BOUNDARY_PER_DIMENSION, 2) + 1) / 2
    source, values = HEAT.evaluate("source", inside), HEAT.evaluate("boundary", outside)
    layer = {"D": 5, "flavor": "exact", "init_scheme": {"type": "glorot_fine"}}
    model = KAN([2, 6, 6, 1], "chebyshev", layer, seed)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    params = jax.tree.map(lambda leaf: leaf.astype(float), params)

    def u(params, x):
        return nnx.merge(graph, params, rest)(x)[:, 0]

    def along(function, axis):
        return lambda x: jax.jvp(function, [x], [jnp.zeros_like(x).at[:, axis].set(1)])[1]

    def loss(params):
        own = lambda x: u(params, x)  # noqa: E731
        misses = along(own, 0)(inside) - along(along(own, 1), 1)(inside) - source
        return jnp.mean(misses**2) + jnp.mean((own(outside) - values) ** 2)

    by_adam = side.endswith("adam")
    line_search = optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one")  # jaxKAN's default has none.
    optimizer = get_adam(1e-2, "exponential", 2000, 0.7) if by_adam else get_lbfgs(None, 50, linesearch=line_search)

    def step(_, carry):
        params, state = carry
        if by_adam:
            updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        else:
            value, slope = optax.value_and_grad_from_state(loss)(params, state=state)
            updates, state = optimizer.update(slope, state, params, value=value, grad=slope, value_fn=loss)
        return optax.apply_updates(params, updates), state

    steps, history = jax.jit(lambda carry: jax.lax.fori_loop(0, 50, step, carry)), []
    carry = jax.tree.map(lambda leaf: np.asarray(leaf), (params, optimizer.init(params)))
    while time.perf_counter() - start < limit:
        carry = jax.block_until_ready(steps(carry))
        history.append((time.perf_counter() - start, carry[0]))
    predict = jax.jit(u)
    return [(seconds, error(problem, predict(params, test_x), test_y)) for seconds, params in history]


def pykan(side, problem, limit, seed):
    """pykan's recipe for this function: its exact [2, 1, 1] shape, and L-BFGS on ever finer grids."""
    import kan
    import torch

    torch.set_default_dtype(torch.float64)
    x, y, test_x, test_y = map(torch.tensor, samples(problem, seed))
    dataset = {"train_input": x, "train_label": y[:, None], "test_input": test_x, "test_label": test_y[:, None]}
    trace, start = [], time.perf_counter()

    def now():
        return torch.tensor(time.perf_counter() - start)

    os.mkdir("model")  # Refining writes a log there.
    # The seed is its tutorial's. From seed 0 it stalls at an error of 0.3.
    model = kan.KAN(width=[2, 1, 1], grid=3, k=3, seed=1, symbolic_enabled=False, auto_save=False)
    for grid in (3, 5, 10, 20, 50, 100):
        model = model.refine(grid) if trace else model
        model.auto_save = False
        results = model.fit(dataset, opt="LBFGS", steps=int(side.partition("-")[2]), metrics=[now])
        trace += [(float(s), float(e)) for s, e in zip(results["now"], results["test_loss"], strict=True) if e == e]
        if now() > limit:
            break
    return trace


if __name__ == "__main__":
    side, problem, limit, seed = sys.argv[1:]
    jax.config.update("jax_enable_x64", True)
    function = {"kan": kan_side, "mlp": mlp_side, "jaxkan": jaxkan, "pykan": pykan}[side.partition("-")[0]]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), contextlib.redirect_stdout(sys.stderr):
        measured = function(side, problem, float(limit), int(seed))
    print(json.dumps(measured))
