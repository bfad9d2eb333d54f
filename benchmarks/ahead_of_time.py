"""Compiles the train step for simulated devices from config.json alone, and lowers it for TPU and CUDA.

JAX_NUM_CPU_DEVICES=64 python -m benchmarks.ahead_of_time --config configs/llama13b_doran.py --mesh.fsdp 64
"""

import dataclasses
import json
import sys
import time

import jax
import numpy as np

from doran_jax.cli.flags import parse_config
from doran_jax.data.text.encoding import Example
from doran_jax.data.text.packing import pack
from doran_jax.runs.batching import traced_micro_step
from doran_jax.runs.layout import Layout
from doran_jax.tasks.registry import make_task


def main():
    task = make_task(parse_config("ahead_of_time", sys.argv[1:]))
    layout = Layout(task)
    micro, start = layout.micro_batch(None), time.perf_counter()
    rows = pack([Example(np.arange(2), np.arange(2) > 0)], micro.length, micro.total_rows).rows

    def traced(attention):
        task.config = task.config.with_settings({"compute.attention": attention})
        return traced_micro_step(layout, micro, rows)

    step, lowered = traced("portable"), []
    with jax.set_mesh(layout.devices):
        memory = step.lower().compile().memory_analysis()
        seconds = time.perf_counter() - start
        for name, program in {"tpu": step, "cuda": step, "tpu with splash": traced("splash")}.items():
            program.lower(lowering_platforms=(name.split()[0],))
            lowered.append(name)
    layers = [leaf for name, layer in layout.base.items() if "layers_" in name for leaf in jax.tree.leaves(layer)]
    figures = {
        "mesh": dict(layout.mesh.shape),
        "micro_batch": dataclasses.asdict(micro),
        "compile_seconds": round(seconds, 1),
        "argument_bytes": memory.argument_size_in_bytes,
        "temporary_bytes": memory.temp_size_in_bytes,
        "planned": layout.memory.estimate(micro.rows, micro.length, micro.remat),
        "layer_bytes": sum(leaf.size * leaf.dtype.itemsize for leaf in layers),
        "lowered": lowered,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
