"""The LLaMA-7B shape and ViT-B/16 with random weights, beside PEFT, on one GPU and with no network.

python -m benchmarks.gpu [--tiny]. It needs CUDA builds of JAX and PyTorch, and 15 GB of scratch space.
"""

import sys
import tempfile
from pathlib import Path

import jax

from benchmarks import training, workloads
from benchmarks.measure import run
from benchmarks.training import Workload

TINY_VIT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
}


def main(scratch, tiny):
    jax.config.update("jax_platforms", "cpu")  # This process must leave the GPU's memory to those that it times.
    llama = workloads.llama_shape(64, 128, 2, 4) if tiny else workloads.LLAMA_7B
    vit = workloads.random_model(scratch / "vit", {"model_type": "vit"} | (TINY_VIT if tiny else {}))
    rows = workloads.write(scratch / "rows.jsonl", workloads.commonsense_rows(None, "train", 1000))
    images = workloads.noise_images(scratch / "images", 128 if tiny else 1024)
    two_layers = workloads.random_model(scratch / "two-layers", llama | {"num_hidden_layers": 2})
    for name, model, data in [("LLaMA, two layers", two_layers, rows), ("ViT", vit, images)]:
        errors = run("benchmarks.step", "check", "--model", model, "--data.train", data, "--batch-size", 4).json
        print(f"{name}, relative error of [loss, gradient]: {errors}", flush=True)

    ceiling = run("benchmarks.step", "ceiling").json
    print(f"Matmul ceiling: {ceiling / 1e9:,.0f} GFLOP/s")
    cases = {
        "LLaMA": Workload(workloads.random_model(scratch / "llama", llama), rows, micro_batches=(8, 16, 32)),
        "ViT": Workload(vit, images, 64, rank=8, dropout=0, micro_batches=(64,), unit="examples"),
    }
    for name, workload in cases.items():
        print(name)
        training.compare(workload, steps=3 if tiny else 12, rounds=1, ceiling=ceiling)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), tiny="--tiny" in sys.argv)
