"""Evaluation and generation through our Python API and through transformers' `generate`.

Run as a module, it times one side after a warm-up, tokenising included, and prints JSON.
"""

import dataclasses
import json
import sys
import time
from pathlib import Path

from benchmarks.measure import SAME_ALLOCATOR, Side, fastest, run

NEW_TOKENS = {"evaluate": 32, "generate": 64}
UNITS = {"evaluate": "rows", "generate": "tokens"}
PEER_BATCH_SIZES = (16, 32, 64)


def compare(work, model, data, rounds):
    """To evaluate, `model` should be tuned, so that the peer stops after a short answer as it would in earnest."""
    unit = UNITS[work]
    tuning = run("benchmarks.inference", "peer", work, model, data, *PEER_BATCH_SIZES, env=SAME_ALLOCATOR)
    size = fastest(tuning.json, unit)
    mine, theirs = Side("doran_jax", unit), Side(f"transformers, greedy, batches of {size}", unit)
    for _ in range(rounds):
        finished = run("benchmarks.inference", "ours", work, model, data, 32)
        mine.add(finished, finished.json["32"])
        finished = run("benchmarks.inference", "peer", work, model, data, size, env=SAME_ALLOCATOR)
        theirs.add(finished, finished.json[size])
    print(mine, theirs, f"  {mine.rate / theirs.rate:.2f}x the speed", sep="\n", flush=True)


def ours(work, model, data):
    from doran_jax import Config
    from doran_jax.config import DataConfig
    from doran_jax.data.text.reader import read_records
    from doran_jax.runs.loading import open_model
    from doran_jax.training import cluster

    config = Config(model=model, data=DataConfig(eval=str(data)))
    cluster.start(config.cluster)
    opened, prompts = open_model(config, None), [record.prompt for record in read_records(data)]

    def call(batch_size, warming_up):
        if work == "evaluate":
            scoring = dataclasses.replace(config.eval, limit=16 if warming_up else None)
            opened.task.config = dataclasses.replace(opened.task.config, eval=scoring)
            return {"rows": opened.evaluate().results["examples"]}
        texts = opened.generate(prompts, batch_size, max_new_tokens=NEW_TOKENS[work])
        return {
            "tokens": sum(min(len(ids), NEW_TOKENS[work]) for ids in opened.task.encoder.tokenizer(texts).input_ids)
        }

    return call


def peer(work, model, data):
    import torch
    import transformers

    from benchmarks.peer import DEVICE
    from doran_jax.data.text.reader import read_records
    from doran_jax.data.text.templates import render_prompt

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(DEVICE)

    def call(batch_size, warming_up):
        prompts = [render_prompt(record, "alpaca", tokenizer) for record in read_records(data)]
        ids, tokens = sorted(tokenizer(prompts[: 4 if warming_up else None]).input_ids, key=len), 0
        for start in range(0, len(ids), batch_size):
            batch = tokenizer.pad({"input_ids": ids[start : start + batch_size]}, return_tensors="pt").to(DEVICE)
            made = model.generate(**batch, max_new_tokens=NEW_TOKENS[work], do_sample=False)
            tokens += int((made[:, batch.input_ids.shape[1] :] != tokenizer.eos_token_id).sum())
        return {"rows": len(ids), "tokens": tokens}

    return call


def main(side, work, model, data, *batch_sizes):
    call, results = {"ours": ours, "peer": peer}[side](work, model, Path(data)), {}
    call(int(batch_sizes[0]), warming_up=True)
    for size in batch_sizes:
        start = time.perf_counter()
        results[size] = [call(int(size), warming_up=False) | {"seconds": time.perf_counter() - start}]
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
