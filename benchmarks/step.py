"""Measurements of the compiled step itself, each run as a process of its own.

python -m benchmarks.step ceiling | overhead TRAIN_FLAGS | check TRAIN_FLAGS
"""

import dataclasses
import json
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

from doran_jax.cli.flags import parse_config
from doran_jax.data.order import batch_indices
from doran_jax.ops import allocator
from doran_jax.runs.layout import Layout
from doran_jax.tasks.registry import make_task
from doran_jax.training import cluster
from doran_jax.training.optimizer import Rates
from doran_jax.training.step import MicroBatches, Recipe, compiled_step, loss_and_gradient

PAIRS = 8


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def ceiling():
    """The best FLOP/s of a large bfloat16 product."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    product = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))
    return 2 * size**3 / min(seconds(lambda: product(x)) for _ in range(50))


def first_step(config):
    task = make_task(config)
    layout, data = Layout(task), task.training_data()
    micro, base = layout.micro_batch(data), layout.load_base()
    batch = data.batch(batch_indices(len(data), config.batch_size, 0, 1), 1, micro.row_multiple, micro.length)
    recipe = Recipe(task.model(micro.remat), task.loss, task.config.adapter)
    return (
        recipe,
        base,
        layout.initial_state(base),
        MicroBatches.of(batch, micro.total_rows, config.batch_size, micro.halves),
    )


def overhead(config):
    """DoRAN's step time over LoRA's. Steps alternate, since a machine drifts by more than the two differ."""

    def stepper(method):
        recipe, base, state, batch = first_step(
            dataclasses.replace(config, adapter=dataclasses.replace(config.adapter, method=method))
        )

        def step():
            nonlocal state
            state, measured = compiled_step()(recipe, base, state, batch, Rates(1e-4), np.uint32([0, 1]))
            return measured

        return step

    doran, lora = stepper("doran"), stepper("lora")
    with allocator.reuse_pages():
        ratios = [seconds(doran) / seconds(lora) for _ in range(PAIRS + 1)][1:]
    return {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}


def check(config):
    """Relative errors of the loss and gradient: float32 against the CPU's, and bfloat16 against float32."""

    def measure(dtype, device):
        recipe, base, state, batch = first_step(dataclasses.replace(config, dtype=dtype))
        # Off the start, where b = 0 and a zero head would leave most gradients at zero.
        draw = np.random.default_rng(0)
        adapter = jax.tree.map(
            lambda x: x + 0.01 * draw.standard_normal(x.shape, np.float32), jax.device_get(state.adapter)
        )
        recipe = recipe._replace(adapter=dataclasses.replace(recipe.adapter, dropout=0))
        inputs = jax.device_put((base, adapter, batch, jax.random.key(0)), device)
        loss, gradient = jax.device_get(jax.jit(loss_and_gradient, static_argnums=0)(recipe, *inputs))
        return loss, np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])

    def errors(ours, reference):
        return [float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(ours, reference, strict=True)]

    exact = measure("float32", jax.devices()[0])
    on_cpu = errors(exact, measure("float32", jax.devices("cpu")[0]))
    rounded = errors(measure("bfloat16", jax.devices()[0]), exact)
    assert max(on_cpu) < 1e-3 and rounded[0] < 0.01 and rounded[1] < 0.1, (on_cpu, rounded)
    return {"float32 against CPU": on_cpu, "bfloat16 against float32": rounded}


if __name__ == "__main__":
    name, config = sys.argv[1], parse_config("step", sys.argv[2:])
    cluster.start(config.cluster)
    print(json.dumps(ceiling() if name == "ceiling" else {"overhead": overhead, "check": check}[name](config)))
