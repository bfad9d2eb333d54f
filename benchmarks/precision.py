"""The held-out loss after the same steps in float32, in bfloat16, and with an accelerator's settings on this device.

python -m benchmarks.precision TRAIN_FLAGS
"""

import dataclasses
import sys
import tempfile

import doran_jax
from doran_jax.cli.flags import parse_config
from doran_jax.ops import backend

# Without this option, a CPU would keep in float32 much of what an accelerator rounds.
ROUNDED = (*backend.CPU.options, ("xla_allow_excess_precision", False))
SIDES = {
    "float32": ("float32", None),
    "an accelerator's bfloat16": ("bfloat16", dataclasses.replace(backend.GPU, fused_attention=None, options=ROUNDED)),
    "bfloat16": ("bfloat16", None),
}


def held_out_loss(flags, dtype, record):
    with tempfile.TemporaryDirectory() as folder, backend.use(record):
        config = parse_config("precision", [*flags, "--dtype", dtype, "--workdir", folder])
        return doran_jax.train(config)["loss"]


if __name__ == "__main__":
    losses = {}
    for name, side in SIDES.items():
        losses[name] = held_out_loss(sys.argv[1:], *side)
        print(f"{name}: {losses[name]:.5f}, {losses[name] / losses['float32'] - 1:+.3%}", flush=True)
