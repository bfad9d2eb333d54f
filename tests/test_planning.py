"""The memory estimate, `doran plan` for other devices, and what a run on an accelerator checks before it starts."""

import dataclasses
import json

import pytest
import tiny
from test_sharding import llama_shape

from doran_jax import Config, UserError
from doran_jax.cli.flags import parse_config
from doran_jax.data.text.packing import lay_out_rows
from doran_jax.ops import attention, backend
from doran_jax.ops.attention_trial import beats_portable
from doran_jax.ops.capacity import Hardware
from doran_jax.runs import batching
from doran_jax.runs.batching import Batching, compiled_bytes, traced_micro_step
from doran_jax.runs.layout import Layout
from doran_jax.tasks.registry import make_task
from doran_jax.training import microbatch
from doran_jax.training.memory import MemoryModel
from doran_jax.training.microbatch import MicroBatch, peak_bytes

ACCELERATOR = dataclasses.replace(backend.GPU, fused_attention=None, runtime_bytes=0)


@pytest.mark.parametrize("remat", [False, True])
def test_the_estimate_is_within_a_tenth_of_the_compilers_figure(remat, tmp_path):
    with backend.use(dataclasses.replace(backend.CPU, runtime_bytes=0)):
        layout = Layout(make_task(Config(model=str(llama_shape(tmp_path, 1024, 2816, 4, 16)))))
        micro = MicroBatch(rows=2, length=512, remat=remat, shards=1)
        program = traced_micro_step(layout, micro, lay_out_rows([[]] * 2, 512)).lower().compile()
        assert peak_bytes(micro, layout.memory) == pytest.approx(compiled_bytes(layout, program), rel=0.1)


def test_on_a_cpu_a_rematerialised_layer_keeps_little_more_than_its_input(tmp_path):
    def temporaries(depth):
        config = Config(str(llama_shape(tmp_path, 4096, 11008, depth, 32)), quantize="nf4")
        layout = Layout(make_task(config.with_settings({"adapter.targets": ("q", "v")})))
        with backend.use(backend.CPU):
            traced = traced_micro_step(layout, MicroBatch(1, 288, True, 1), lay_out_rows([[]], 288))
        return traced.lower().compile().memory_analysis().temp_size_in_bytes

    input_bytes = 288 * 4096 * 4
    assert temporaries(8) - temporaries(3) < 5 * 2 * input_bytes


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(*flags):
        tiny.doran("plan", "--model", llama_shape(tmp_path, 5120, 13824, 40, 40), "--json", *flags)
        return json.loads(capsys.readouterr().out)

    return plan


def test_plan_ends_with_a_change_that_does_fit(plan):
    refused = plan("--device", "RTX4090")
    assert not refused["fits"] and "The cheapest change that fits is --quantize int8." in refused["verdict"]
    assert plan("--device", "rtx4090", "--quantize", "int8")["verdict"] == "It fits."
    assert (
        "2 devices, with --mesh.fsdp 2."
        in plan("--device", "rtx4090", "--adapter.method", "lora", "--quantize", "nf4", "--compute.device-memory", 9)[
            "verdict"
        ]
    )
    assert plan("--device", "rtx4090", "--devices", 2)["verdict"] == "It fits."
    assert "--dtype bfloat16" in plan("--device", "a100-40", "--dtype", "float32")["verdict"]


def test_plan_covers_evaluation_and_idle_devices(plan):
    figures = plan("--device", "h100", "--devices", 64, "--data.max-length", 65536)
    assert figures["mesh"] == {"data": 64, "fsdp": 1, "tensor": 1}
    assert figures["evaluation_bytes"]["decoding one prompt"] > 2 * 40 * 5120 * 2 * 65536  # Its keys and values.
    assert not figures["fits"] and "--data.max-length" in figures["verdict"]
    assert "32 of the 64 rows" in figures["notes"][0] and "--batch-size 64" in figures["notes"][0]


def test_an_unknown_device_is_refused_with_the_known_ones(flags):
    assert "h100" in tiny.refusal("plan", *flags, "--device", "h1000")


@pytest.mark.parametrize(("devices", "length"), [(1, 512), (32, 128)])
def test_rows_are_shorter_where_devices_would_be_idle(devices, length, tmp_path):
    task = make_task(Config(model=str(llama_shape(tmp_path, 4096, 11008, 2, 32))))
    with backend.use(backend.GPU):
        layout = Layout(task, Hardware.named("h100", devices, task.config.compute))
        micro = microbatch.choose({128: [32], 512: [7]}, layout.memory, layout.capacity, task.config.compute)
    assert micro.length == length


def choose(flags, *more, stored=None):
    task = make_task(parse_config("train", list(map(str, [*flags, *more]))))
    batches = Batching.choose(Layout(task), task.training_data(), stored)
    return batches, batches.record | {"config": dataclasses.asdict(task.config)}


def test_a_micro_batch_that_the_compiler_finds_too_large_steps_down(flags, monkeypatch):
    """The estimate is made a quarter of what it should be, and memory so small that only the compiler can tell."""
    estimate = MemoryModel.estimate
    monkeypatch.setattr(MemoryModel, "estimate", lambda *given: {k: v // 4 for k, v in estimate(*given).items()})
    monkeypatch.setattr(batching.cluster, "MIB", 1)
    flags = [*flags, "--batch-size", 40, "--compute.device-memory", 3 / 1024]
    with backend.use(dataclasses.replace(ACCELERATOR, trusted_share=float("inf"))):
        unchecked, stored = choose(flags)
    with backend.use(ACCELERATOR):
        checked, _ = choose(flags, stored=stored)
        (micro,), layout = checked.micros, checked.layout
        program = traced_micro_step(layout, micro, lay_out_rows([[]] * micro.rows, micro.length)).lower().compile()
        assert checked.micros != unchecked.micros
        assert compiled_bytes(layout, program) <= layout.capacity
        with pytest.raises(UserError, match="Training needs about"):
            choose(flags, "--compute.device-memory", 1e-5)


def test_the_step_that_was_checked_is_not_compiled_again(flags, tmp_path, caplog):
    caplog.set_level("DEBUG", "jax._src.interpreters.pxla")
    with backend.use(ACCELERATOR):
        tiny.doran("train", *flags, "--steps", 1, "--workdir", tmp_path)
    assert caplog.text.count("Compiling jit(micro_step)") == 1


def test_the_faster_kernel_is_recorded_and_a_resumed_run_keeps_it(flags, monkeypatch):
    record = dataclasses.replace(backend.GPU, trusted_share=float("inf"))
    with backend.use(record):
        monkeypatch.setattr(batching, "beats_portable", lambda *_: True)
        first, stored = choose(flags)
        monkeypatch.setattr(batching, "beats_portable", lambda *_: False)
        resumed, _ = choose(flags, stored=stored)
        assert stored["micro_batch"]["attention"] == resumed.loss.models[0].compute.attention == "cudnn"
        assert choose(flags)[0].micros[0].attention == "portable"
    assert choose(flags, stored=stored)[0].micros == [dataclasses.replace(first.micros[0], attention="portable")]


def ignoring_the_tree(q, k, v, mask, dtype):
    return attention.portable(q, k, v, mask._replace(subtree_end=mask.subtree_end + 99), dtype)


@pytest.mark.parametrize(
    ("kernel", "seconds", "wins"),
    [(attention.portable, 1, True), (attention.portable, 3, False), (ignoring_the_tree, 1, False), (None, 1, False)],
)
def test_a_kernel_must_run_agree_and_be_faster(kernel, seconds, wins, monkeypatch):
    monkeypatch.setattr("doran_jax.ops.attention_trial.log.propagate", False)
    times = iter([[2], [seconds]])
    monkeypatch.setattr("timeit.repeat", lambda *_, **__: next(times))
    monkeypatch.setitem(attention.KERNELS, "cudnn", kernel or attention.KERNELS["cudnn"])  # The real one needs a GPU.
    assert beats_portable("cudnn", (2, 24, 4, 8), (2, 2, 27, 8), True, "bfloat16") == wins


def test_a_run_takes_most_of_a_gpu_unless_told_otherwise(monkeypatch):
    for given, expected in [({}, "0.92"), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, None)]:
        monkeypatch.setattr("os.environ", given)
        backend.claim_device_memory()
        assert given.get("XLA_CLIENT_MEM_FRACTION") == expected
