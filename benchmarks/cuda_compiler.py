"""Compiles training, scoring and decoding for GPUs that are not present, with XLA's own CUDA compiler.

python -m benchmarks.cuda_compiler [--shapes 7b] [--cards h100] [--devices 1] [--programs training] [TRAIN_FLAGS]

It needs JAX's CUDA plugin and `nvidia-cuda-nvcc`, but no GPU and no weights: see docs/scaling.md.
"""

import dataclasses
import itertools
import json
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import numpy as np
import tyro
from jax.experimental import topologies

from benchmarks import workloads
from benchmarks.roofline import Program, Rates
from doran_jax.adapters.low_rank import cached_norms
from doran_jax.adapters.masking import freeze
from doran_jax.adapters.stacking import stack
from doran_jax.cli.flags import parse_config
from doran_jax.data.text.packing import lay_out_rows
from doran_jax.mesh import ROW_AXES, replicate
from doran_jax.models.decode import decode
from doran_jax.ops import backend
from doran_jax.ops.capacity import GIB, GPUS, Hardware
from doran_jax.runs import advice
from doran_jax.runs.batching import compiled_bytes, traced_micro_step
from doran_jax.runs.layout import Layout
from doran_jax.tasks.generation import prompt_bytes, prompts_that_fit
from doran_jax.tasks.language_evaluation import PUBLISHED_DECODING
from doran_jax.tasks.packed_text import entry_log_probs
from doran_jax.tasks.registry import make_task
from doran_jax.training.microbatch import peak_bytes
from doran_jax.training.optimizer import ADAMW, hyperparams_at
from doran_jax.training.sharding import on_devices
from doran_jax.training.step import SUMS, State, Totals, emit_step, update_step
from doran_jax.trees import by_path, map_by_path


class Card(NamedTuple):
    capability: tuple[int, int]
    cores: int
    threads_per_core: int
    shared_kib: int
    cache_mib: int
    rates: Rates
    """For the roofline: about three quarters of the card's dense peak, and nine tenths of its bandwidth."""


CARDS = {
    "h100": Card((9, 0), 132, 2048, 228, 50, Rates(750e12, 50e12, 3e12)),
    "a100-40": Card((8, 0), 108, 2048, 164, 40, Rates(235e12, 15e12, 1.4e12)),
    "rtx4090": Card((8, 9), 128, 1536, 100, 72, Rates(125e12, 60e12, 0.9e12)),
    "rtx4060": Card((8, 9), 24, 1536, 100, 24, Rates(23e12, 11e12, 0.25e12)),
}


def compile_only_devices(name, count):
    card = CARDS[name]
    target = f"""
        platform_name: "CUDA" device_description_str: "{name}"
        runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {card.capability[0]} minor: {card.capability[1]} }}
          device_memory_size: {int(GPUS[name] * GIB)} memory_bandwidth: {int(card.rates.bytes_per_second / 0.9)}
          l2_cache_size: {card.cache_mib * 2**20} core_count: {card.cores} fpus_per_core: 128 clock_rate_ghz: 1.8
          shared_memory_per_core: {card.shared_kib * 1024} shared_memory_per_block: 49152
          shared_memory_per_block_optin: {(card.shared_kib - 1) * 1024}
          threads_per_core_limit: {card.threads_per_core} threads_per_block_limit: 1024 threads_per_warp: 32
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}"""
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}").devices


def shaped(layout, tree, *axes):
    sharding = jax.NamedSharding(layout.devices, jax.P(*axes))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def unmerged_params(layout):
    def adapted(path, weight):
        return shaped(layout, layout.emitted[path]).replace(w=weight) if path in layout.emitted else weight

    return map_by_path(adapted, layout.placed(layout.base))


def training(layout):
    """Each program is traced, and comes with its shape, the plan's bytes, and its FLOP for each parameter."""
    micro = layout.micro_batch(None)
    traced = traced_micro_step(layout, micro, lay_out_rows([[]] * micro.total_rows, micro.length))
    shape = f"{micro.rows} x {micro.length}" + ", rematerialised" * micro.remat
    return traced, shape, peak_bytes(micro, layout.memory), 4 * micro.rows * micro.length


def updating(layout):
    """The norms' gradient reads every adapted weight. It runs after the activations are freed."""
    state = shaped(layout, jax.eval_shape(lambda a: stack(State(a, freeze(ADAMW).init(a))), layout.adapter))
    weights = by_path(layout.placed(layout.base))
    weights |= shaped(layout, jax.eval_shape(cached_norms, weights, layout.adapter))
    config = layout.task.config
    changes, _, overlaps = shaped(
        layout, jax.eval_shape(lambda *a: emit_step(config.adapter, *a), weights, state.adapter)
    )
    totals = Totals(changes, dict.fromkeys(SUMS, np.float32(1)), overlaps)
    update = jax.jit(update_step, static_argnums=(0, 1), donate_argnums=3, keep_unused=True)
    traced = update.trace(config.adapter, ADAMW, weights, state, totals, hyperparams_at(1, 1, config.optim))
    return traced, "", sum(layout.memory.fixed.values()), None


def scoring(layout):
    length, model = layout.task.row_length, layout.task.model()
    count = max(backend.GPU.scoring_tokens // 2 // length, 1)
    rows = shaped(layout, lay_out_rows([[]] * count * layout.memory.shards, length), ROW_AXES)
    score = jax.jit(lambda params, rows: replicate(entry_log_probs(model, params, rows)))
    planned = advice.evaluation_bytes(layout, length)["scoring"]
    return score.trace(unmerged_params(layout), rows), f"{count} x {length}", planned, 2 * count * length


def decoding(layout):
    """Its loops count once, so the bytes gathered are those of one chunk of the prompts and one new token."""
    length, model, limits = layout.task.row_length, layout.task.model(), PUBLISHED_DECODING
    each = prompt_bytes(model, length, limits)
    resident = advice.evaluation_bytes(layout, length)["decoding one prompt"] - each
    wanted = -(-layout.task.config.eval.batch_size // layout.memory.shards)
    count = min(wanted, prompts_that_fit(model, length, limits, layout.capacity - resident, wanted))
    rows = count * layout.memory.shards
    ends = np.zeros((rows, 1), np.int32)
    inputs = lay_out_rows([[]] * rows, length)[:3], ends, np.zeros((rows, 1, 2), np.uint32), ends
    traced = decode.trace(model, limits, unmerged_params(layout), *shaped(layout, inputs, ROW_AXES), np.int32([2]))
    return traced, f"{count} prompts of {length}", resident + count * each, None


def measure(layout, card, build):
    with jax.set_mesh(layout.devices):
        traced, shape, planned, flop_per_parameter = build(layout)
        figures = {"shape": shape, "planned_gib": planned / GIB, "capacity_gib": layout.capacity / GIB}
        if layout.memory.fixed["weights"] > layout.capacity:
            return figures | {"fits": False}
        compiled = traced.lower(lowering_platforms=("cuda",)).compile()
    program, needed = Program(compiled.as_text()), compiled_bytes(layout, compiled)
    figures |= {
        "compiled_gib": needed / GIB,
        "temporaries_gib": compiled.memory_analysis().temp_size_in_bytes / GIB,
        "fits": needed <= layout.capacity,
        "gathered_gib": program.gathered_bytes() / GIB,
    }
    if flop_per_parameter:
        flop = flop_per_parameter * layout.parameter_counts["base"] / layout.mesh.shape["tensor"]
        figures["roofline_estimate_tflops"] = flop / program.seconds(card.rates).total() / 1e12
    return figures


@dataclasses.dataclass(frozen=True)
class Options:
    shapes: tuple[str, ...] = ("7b", "13b")
    """Any of `workloads.SHAPES`. These two take the paper's recipe, and the others the defaults."""
    cards: tuple[Literal["h100", "a100-40", "rtx4090", "rtx4060"], ...] = ("h100", "a100-40", "rtx4090")
    devices: tuple[int, ...] = (1, 8)
    programs: tuple[Literal["training", "updating", "scoring", "decoding"], ...] = ("training", "scoring", "decoding")
    layers: int | None = None
    """Fewer than the model's own, for a quick look."""


def main(options, flags, folder):
    builders = {"training": training, "updating": updating, "scoring": scoring, "decoding": decoding}
    for shape, card, devices in itertools.product(options.shapes, options.cards, options.devices):
        depth = {"num_hidden_layers": options.layers} if options.layers else {}
        Path(folder, "config.json").write_text(json.dumps(workloads.SHAPES[shape] | depth))
        recipe = ["--config", f"configs/llama{shape}_doran.py"] * (shape in ("7b", "13b"))
        config = parse_config("cuda_compiler", [*recipe, *flags, "--model", folder])
        layout = Layout(make_task(config), Hardware.named(card, devices, config.compute))
        layout.devices = on_devices(layout.mesh, compile_only_devices(card, devices))
        for name in options.programs:
            figures = measure(layout, CARDS[card], builders[name])
            rounded = {key: round(value, 2) if isinstance(value, float) else value for key, value in figures.items()}
            about = {"model": shape, "card": card, "mesh": layout.mesh.axis_sizes, "program": name}
            print(json.dumps(about | rounded), flush=True)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as scratch, backend.use(backend.GPU):
        main(*tyro.cli(Options, return_unknown_args=True), scratch)
