"""Compiles the train step for simulated devices from config.json alone, and lowers it for TPU and CUDA.

JAX_NUM_CPU_DEVICES=64 python -m benchmarks.ahead_of_time --config configs/llama13b_doran.py --mesh.fsdp 64
"""

import dataclasses
import json
import sys
import time

import jax

from doran_jax.cli.flags import parse_config
from doran_jax.data.text.packing import lay_out_rows
from doran_jax.ops import backend
from doran_jax.runs.batching import compiled_bytes, traced_micro_step
from doran_jax.runs.layout import Layout
from doran_jax.tasks.registry import make_task

TARGETS = {
    "tpu": ("tpu", backend.TPU, "portable"),
    "cuda": ("cuda", backend.GPU, "portable"),
    "tpu with splash": ("tpu", backend.TPU, "splash"),
}


def main():
    task = make_task(parse_config("ahead_of_time", sys.argv[1:]))
    layout = Layout(task)
    micro = layout.micro_batch(None)
    rows = lay_out_rows([[]] * micro.total_rows, micro.length)
    start = time.perf_counter()
    compiled = traced_micro_step(layout, micro, rows).lower().compile()
    seconds = time.perf_counter() - start
    lowered = []
    for name, (platform, record, attention) in TARGETS.items():
        with backend.use(record):
            traced = traced_micro_step(layout, dataclasses.replace(micro, attention=attention), rows)
            traced.lower(lowering_platforms=(platform,))
        lowered.append(name)
    layers = [leaf for name, layer in layout.base.items() if "layers_" in name for leaf in jax.tree.leaves(layer)]
    figures = {
        "mesh": dict(layout.mesh.shape),
        "micro_batch": dataclasses.asdict(micro),
        "compile_seconds": round(seconds, 1),
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "compiled_bytes": compiled_bytes(layout, compiled),
        "planned": layout.memory.estimate(micro.rows, micro.length, micro.remat),
        "layer_bytes": sum(leaf.size * leaf.dtype.itemsize for leaf in layers),
        "lowered": lowered,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
