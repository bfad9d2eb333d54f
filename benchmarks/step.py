"""Measurements of the compiled step itself, each run as a process of its own.

python -m benchmarks.step ceiling | overhead TRAIN_FLAGS | check TRAIN_FLAGS
"""

import json
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

from doran_jax import fit
from doran_jax.cli.flags import parse_config
from doran_jax.mesh import AXES
from doran_jax.ops import backend
from doran_jax.runs.batching import Batching
from doran_jax.runs.layout import Layout
from doran_jax.tasks.registry import make_task
from doran_jax.training import cluster
from doran_jax.training.optimizer import ADAMW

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
    """The arguments of `fit` that repeat a run's first batch."""
    task = make_task(config)
    layout = Layout(task)
    batching, base = Batching.choose(layout, task.training_data(), None), layout.load_base()
    batch = batching(1)
    return {
        "loss": batching.loss,
        "base": base,
        "adapter": layout.initial_adapter(base),
        "batches": lambda step: batch,
        "config": task.config.adapter,
    }


def overhead(config):
    """DoRAN's step time over LoRA's. Steps alternate, since a machine drifts by more than the two differ."""
    runs = [first_step(config.with_settings({"adapter.method": method})) for method in ("doran", "lora")]

    def step_seconds(run):
        rates = {"learning_rate": 1e-4, "weight_decay": 0.0, "clip_norm": 1.0}
        return fit(**run, optimizer=ADAMW, steps=2, hyperparams=lambda step: rates).metrics["seconds"]

    ratios = [step_seconds(runs[0]) / step_seconds(runs[1]) for _ in range(PAIRS)]
    return {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}


def check(config):
    """Relative errors of the loss and gradient: float32 against the CPU's, and bfloat16 against float32."""

    def measure(dtype, device):
        run = first_step(config.with_settings({"dtype": dtype, "adapter.dropout": 0}))
        # Off the start, where b = 0 and a zero head would leave most gradients at zero.
        draw = np.random.default_rng(0)
        run["adapter"] = jax.tree.map(
            lambda x: x + 0.01 * draw.standard_normal(x.shape, np.float32), jax.device_get(run["adapter"])
        )
        mesh = jax.sharding.Mesh([[[device]]], AXES)
        with backend.use(backend.CPU if device.platform == "cpu" else backend.current()):
            result = fit(**run, optimizer=optax.trace(decay=0), steps=1, mesh=mesh)  # Its state is the gradient.
        return result.metrics["loss"], np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result.optimizer)])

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
