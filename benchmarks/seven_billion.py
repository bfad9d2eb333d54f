"""Takes real optimizer steps on the LLaMA-7B or 13B shape, and sets peak memory beside the plan's figure.

python -m benchmarks.seven_billion 7b|13b [TRAIN_FLAGS]. The checkpoint takes 14 or 26 GB of scratch space.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import workloads
from benchmarks.measure import run, train

shape, *overrides = sys.argv[1:]
with tempfile.TemporaryDirectory() as scratch:
    model = workloads.random_model(Path(scratch, "model"), workloads.SHAPES[shape])
    rows = workloads.write(Path(scratch, "rows.jsonl"), workloads.commonsense_rows(None, "train", 200))
    flags = ["--config", f"configs/llama{shape}_doran.py", "--model", model, "--data.train", rows]
    flags += ["--batch-size", 2, "--steps", 3, *overrides]
    plan = run("doran_jax", "plan", *flags, "--json").json
    finished, metrics = train(*flags)
    print(*metrics, plan["micro_batch"], sep="\n")
    print(f"Peak {finished.peak_bytes / 2**30:.2f} GiB; planned {plan['bytes_per_device'] / 2**30:.2f} GiB")
