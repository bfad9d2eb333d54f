"""Meshes of simulated devices, which need processes of their own."""

import dataclasses
import itertools
import json
import re
import shutil

import jax
import numpy as np
import pytest
import tiny

from doran_jax import UserError
from doran_jax.config import MeshConfig
from doran_jax.models.settings import Architecture
from doran_jax.training.checksum import checksum
from doran_jax.training.sharding import choose_mesh, on_devices

MESHES = {(8, 1, 1): 1, (1, 8, 1): 8, (2, 2, 2): 4}
"""And how many ways each splits a matrix."""

TRAIN_ON_EACH_MESH = """
import json, sys, jax
from doran_jax.cli import main
from doran_jax.cli.flags import parse_config
from doran_jax.hub.tensors import Tensors
from doran_jax.tasks.registry import make_task
from doran_jax.runs.layout import Layout

for flags in json.loads(sys.argv[1]):
    main(["train", *flags])
    layout, read, sizes = Layout(make_task(parse_config("train", flags))), Tensors.read, []
    Tensors.read = lambda *arguments: (part := read(*arguments), sizes.append(part.size))[0]
    matrices = [leaf for leaf in jax.tree.leaves(layout.load_base()) if leaf.ndim > 1]
    Tensors.read = read
    splits = {leaf.size // leaf.addressable_shards[0].data.size for leaf in matrices}
    print("SPLITS", *splits, max(leaf.size for leaf in matrices) // max(sizes))
"""


def mesh_flags(mesh):
    return [f"--mesh.{axis}={size}" for axis, size in zip(("data", "fsdp", "tensor"), mesh, strict=True)]


def test_every_mesh_follows_one_device_and_resumes_on_one(flags, sums, tmp_path):
    flags = [*map(str, flags), "--adapter.dropout=0", "--optim.learning-rate=0.005", f"--data.eval={sums}"]
    runs = [tmp_path / str(index) for index in range(len(MESHES))]
    commands = [[*flags, *mesh_flags(mesh), f"--workdir={run}"] for mesh, run in zip(MESHES, runs, strict=True)]
    process = tiny.spawn(json.dumps(commands), devices=8, code=TRAIN_ON_EACH_MESH)
    tiny.doran("train", *flags, "--workdir", tmp_path / "one")
    output = tiny.finish(process)
    # Each device holds its share of every matrix, and nothing larger than that share was read from the file.
    assert [line for line in output.splitlines() if "SPLITS" in line] == [f"SPLITS {n} {n}" for n in MESHES.values()]

    shutil.rmtree(runs[2] / "checkpoints/12")
    for run in runs:
        np.testing.assert_allclose(tiny.losses(run), tiny.losses(tmp_path / "one"), atol=1e-4)
        assert tiny.read_rows(run / "predictions.jsonl") == tiny.read_rows(tmp_path / "one/predictions.jsonl")
    tiny.doran("train", *flags, "--workdir", runs[2])
    np.testing.assert_allclose(tiny.losses(runs[2]), tiny.losses(tmp_path / "one"), atol=1e-4)
    tiny.assert_trees_close(tiny.adapter_of(runs[2]), tiny.adapter_of(tmp_path / "one"), atol=1e-3)


def test_bfloat16_vit_and_dpo_follow_one_device(flags, vision_flags, tmp_path):
    """In bfloat16, with dropout for text. The micro-batches are made equal, and with them the masks."""
    short = ["--dtype=bfloat16", "--steps=4", "--optim.learning-rate=0.005", "--data.eval=None"]
    commands = {"text": [*flags, *short, "--adapter.dropout=0.3"], "images": [*vision_flags, *short]}
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(16))
    commands["pairs"] = [*flags, *short, f"--data.train={pairs}", "--adapter.method=parallel"]
    on_mesh = [
        [*map(str, command), *mesh_flags((1, 2, 2)), "--compute.rows=2", f"--workdir={tmp_path / name}"]
        for name, command in commands.items()
    ]
    process = tiny.spawn(json.dumps(on_mesh), devices=4, code=tiny.TRAIN_EACH)
    for name, command in commands.items():
        tiny.doran("train", *command, "--compute.rows=4", "--workdir", tmp_path / f"{name} alone")
    tiny.finish(process)
    for name in commands:
        np.testing.assert_allclose(tiny.losses(tmp_path / name), tiny.losses(tmp_path / f"{name} alone"), rtol=2e-3)
        tiny.assert_trees_close(
            tiny.adapter_of(tmp_path / name), tiny.adapter_of(tmp_path / f"{name} alone"), atol=2e-2
        )


QUEUE_COLLECTIVES = """
import sys, jax, numpy as np
from doran_jax.config import ClusterConfig
from doran_jax.training import checksum, cluster, placement

if sys.argv[1] == "command":
    cluster.start(ClusterConfig())
with jax.set_mesh(placement.mesh_of({"fsdp": 2, "tensor": 2})):
    leaves = [jax.device_put(np.ones((512, 512), "f4"), jax.P("fsdp", "tensor"))] * 2000
    print(int(sum([leaf.sum() for leaf in leaves])) if sys.argv[1] == "command" else checksum.checksum(leaves))
"""


def test_many_queued_collectives_do_not_deadlock_simulated_devices():
    command, library = (tiny.spawn(caller, devices=4, code=QUEUE_COLLECTIVES) for caller in ("command", "library"))
    assert tiny.finish(command).split()[-1] == str(2000 * 512**2)
    assert tiny.finish(library).split()[-1] == checksum([jax.numpy.ones((512, 512))] * 2000)


GATHERED_IN_DECODING = """
import sys, jax, numpy as np
from benchmarks.roofline import Program
from doran_jax import Config
from doran_jax.mesh import put_rows
from doran_jax.models.decode import decode
from doran_jax.models.sampling import Decoding
from doran_jax.runs.layout import Layout
from doran_jax.tasks.registry import make_task

layout = Layout(make_task(Config(model=sys.argv[1]).with_settings({"mesh.fsdp": 4})))
ends = np.zeros((4, 1), np.int32)
with jax.set_mesh(layout.devices):
    inputs = put_rows(((np.zeros((4, 64), np.int32),) * 3, ends, np.zeros((4, 1, 2), np.uint32), ends))
    lowered = decode.lower(layout.task.model(), Decoding(8), layout.placed(layout.base), *inputs, np.int32([1]))
print(Program(lowered.compile().as_text()).gathered_bytes() / (2 * layout.parameter_counts["base"]))
"""


def test_decoding_leaves_sharded_weights_where_they_are(tmp_path):
    process = tiny.spawn(llama_shape(tmp_path, 4096, 11008, 1, 32), devices=4, code=GATHERED_IN_DECODING)
    assert float(tiny.finish(process).splitlines()[-1]) < 0.1


def llama_shape(folder, width, mlp_width, depth, heads):
    shape = {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
    }
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 32000} | shape))
    return folder


def test_the_compiled_step_never_gathers_all_layers_and_lowers_for_accelerators(tmp_path):
    arguments = ["--model", llama_shape(tmp_path, 4096, 11008, 12, 32), "--data.max-length", 512, "--mesh.fsdp", 8]
    code = "from benchmarks.ahead_of_time import main; main()"
    figures = json.loads(tiny.finish(tiny.spawn(*arguments, "--batch-size", 8, devices=8, code=code)).splitlines()[-1])
    assert figures["lowered"] == ["tpu", "cuda", "tpu with splash"]
    assert figures["temporary_bytes"] < figures["layer_bytes"] / 2


GATHER_A_QUANTIZED_WEIGHT = """
import jax, numpy as np
from doran_jax.ops.matmul import product
from doran_jax.ops.quantized import quantize
from doran_jax.training.placement import mesh_of

with jax.set_mesh(mesh_of({"fsdp": 2})):
    x, w = jax.device_put((np.ones((512, 128), "f4"), quantize(np.ones((128, 96), "f4"), "nf4", "f4")), jax.P("fsdp"))
    print(jax.jit(lambda x, w: product(x, w, "float32")).lower(x, w).compile().as_text())
"""


def test_a_quantized_weight_is_gathered_as_its_codes():
    program = tiny.finish(tiny.spawn(devices=2, code=GATHER_A_QUANTIZED_WEIGHT))
    assert set(re.findall(r"= (\w+\[[\d,]+\])\S* all-gather", program)) == {"u8[64,96]", "f32[2,96]"}


@pytest.mark.parametrize(
    ("config", "shape", "trainable", "percent"),
    [
        ("llama7b_doran", (4096, 11008, 32, 32), 17_236_032, 0.255),
        ("llama13b_doran", (5120, 13824, 40, 40), 26_910_800, 0.206),
        ("llama7b_doran_up_down", (4096, 11008, 32, 32), 48_652_416, 0.717),
        ("llama13b_doran_up_down", (5120, 13824, 40, 40), 76_165_280, 0.582),
    ],
)
def test_plan_needs_only_config_json_and_no_devices(config, shape, trainable, percent, tmp_path, capsys):
    model = llama_shape(tmp_path, *shape)
    tiny.doran("plan", "--config", tiny.ROOT / f"configs/{config}.py", "--model", model, "--mesh.fsdp", 64, "--json")
    plan = json.loads(capsys.readouterr().out)
    assert (plan["trainable_parameters"], round(100 * plan["trainable_share"], 3)) == (trainable, percent)
    assert plan["memory"]["weights"] == pytest.approx(2 * plan["base_parameters"] / 64, rel=0.01)
    assert plan["memory"]["optimizer"] == 2 * 4 * trainable


def test_rematerialisation_starts_where_memory_ends(tmp_path, capsys):
    chosen = []
    for memory in (80, 20):
        tiny.doran(
            "plan", "--model", llama_shape(tmp_path, 4096, 11008, 32, 32), "--compute.device-memory", memory, "--json"
        )
        plan = json.loads(capsys.readouterr().out)
        chosen.append(plan["micro_batch"]["remat"])
        assert plan["bytes_per_device"] < memory * 2**30
    assert chosen == [False, True]


def test_plan_marks_the_supervised_part(flags, capsys):
    tiny.doran("plan", *flags)
    printed = capsys.readouterr().out
    assert "<s>What is 0 + 0? ⟦0</s>⟧" in printed and "packing efficiency" in printed


ARCH = Architecture(depth=2, width=48, mlp_width=96, heads=6, kv_heads=2, head_size=8, norm_epsilon=1e-5)


@pytest.mark.parametrize(
    ("axes", "devices", "memory_share", "expected"),
    [
        ({}, 8, 0.1, (8, 1, 1)),
        ({}, 8, 0.6, (8, 1, 1)),  # 7B on a card of 24 GB.
        ({}, 8, 0.9, (2, 4, 1)),
        ({}, 64, 4.0, (8, 8, 1)),  # Within a host, although that leaves less room.
        ({}, 64, 6.0, (4, 16, 1)),
        ({"tensor": 2}, 8, 1.8, (1, 4, 2)),
        ({"fsdp": 2}, 8, 0.1, (4, 2, 1)),
        ({"data": 2}, 8, 0.1, (2, 4, 1)),
        ({"data": 2, "fsdp": 2}, 8, 0.1, (2, 2, 2)),
    ],
)
def test_unset_axes_are_filled_in(axes, devices, memory_share, expected):
    assert choose_mesh(MeshConfig(**axes), devices, ARCH, memory_share, linked=8).axis_sizes == expected


@pytest.mark.parametrize(
    ("axes", "message"),
    [({"tensor": 4}, "2 key-value heads"), ({"fsdp": 32}, "width, 48"), ({"data": 3}, "does not divide 32 devices")],
)
def test_a_mesh_that_does_not_divide_is_refused(axes, message):
    with pytest.raises(UserError, match=message):
        choose_mesh(MeshConfig(**axes), 32, ARCH, 0.1)


@dataclasses.dataclass(frozen=True)
class StandIn:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    process_index: int
    coords: tuple = ()
    core_on_chip: int = 0


def gpu_hosts(*sizes):
    hosts = [host for host, size in enumerate(sizes) for _ in range(size)]
    return [StandIn(id, "gpu", "NVIDIA H100", host, host) for id, host in enumerate(hosts)]


def tpu_slices(kind, torus, slices=1):
    places = itertools.product(range(slices), itertools.product(*map(range, torus)))
    return [StandIn(id, "tpu", kind, index, id // 4, coords) for id, (index, coords) in enumerate(places)]


@pytest.mark.parametrize(
    ("devices", "shape", "slices_in_a_replica"),
    [
        (gpu_hosts(8, 8), (2, 8, 1), 1),
        (gpu_hosts(8, 8), (16, 1, 1), 1),
        (gpu_hosts(4, 4, 4, 4), (2, 4, 2), 2),
        (gpu_hosts(8, 4), (3, 4, 1), 1),
        (tpu_slices("TPU v6 lite", (4, 4, 1)), (1, 8, 2), 1),
        (tpu_slices("TPU v4", (4, 4, 4)), (8, 8, 1), 1),
        (tpu_slices("TPU v5 lite", (4, 4, 1), slices=2), (4, 8, 1), 1),
        (tpu_slices("TPU v4", (2, 2, 4), slices=4), (2, 16, 2), 2),
    ],
)
def test_meshes_over_hosts_and_slices_keep_weights_on_the_fast_links(devices, shape, slices_in_a_replica, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax._src.xla_bridge, "devices", lambda: devices)
    grid = on_devices(choose_mesh(MeshConfig(*shape), len(devices), dataclasses.replace(ARCH, width=64), 0)).devices
    assert grid.shape == shape and set(grid.flat) == set(devices)
    assert {len({device.slice_index for device in replica.flat}) for replica in grid} == {slices_in_a_replica}
    assert all(len({device.slice_index for device in group}) == 1 for group in grid.reshape(-1, shape[2]))
