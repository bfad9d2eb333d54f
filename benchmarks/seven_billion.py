"""Takes real optimizer steps on the LLaMA-7B shape, and sets peak memory beside the plan's figure.

python -m benchmarks.seven_billion [TRAIN_FLAGS]. It needs 20 GiB of memory and 14 GB of scratch space.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import workloads
from benchmarks.measure import run, train

with tempfile.TemporaryDirectory() as scratch:
    model = workloads.random_model(Path(scratch, "model"), workloads.LLAMA_7B)
    rows = workloads.write(Path(scratch, "rows.jsonl"), workloads.commonsense_rows(None, "train", 200))
    flags = ["--config", "configs/llama7b_doran.py", "--model", model, "--data.train", rows]
    flags += ["--batch-size", 2, "--steps", 3, *sys.argv[1:]]
    plan = run("doran_jax", "plan", *flags, "--json").json
    finished, metrics = train(*flags)
    print(*metrics, plan["micro_batch"], sep="\n")
    print(f"Peak {finished.peak_bytes / 2**30:.2f} GiB; planned {plan['bytes_per_device'] / 2**30:.2f} GiB")
