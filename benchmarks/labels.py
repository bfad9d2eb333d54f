"""Scoring every label of a classifier: our one pass over a tree of labels, against each label in transformers.

    python -m benchmarks.labels --model HuggingFaceTB/SmolLM2-135M-Instruct --data FOLDER_WITH_TRAIN_AND_TEST

Both sides score the same seeded sample of test rows with the untrained model, after a warm-up on them (ours) or on
one of them (transformers). Transformers takes a row's labels as one batch, and computes only the logits it needs.
"""

import dataclasses
import time

import numpy as np
import torch
import transformers
import tyro

from doran_jax.config import Config, DataConfig, DType, EvalConfig
from doran_jax.runs.loading import open_model
from doran_jax.tasks.label_scoring import label_log_probs


@dataclasses.dataclass
class Options:
    model: str
    data: str
    rows: int = 32
    peer_rows: int = 8
    """The first of the rows, for the slower side."""
    dtype: DType = "bfloat16"


def peer_log_probs(model, prompt, labels):
    longest = max(map(len, labels))
    ids = torch.tensor([[*prompt, *label, *[0] * (longest - len(label))] for label in labels])
    with torch.inference_mode():
        log_probs = model(ids[:, :-1], logits_to_keep=longest, use_cache=False).logits.float().log_softmax(-1)
    chosen = log_probs.gather(2, ids[:, -longest:, None])[..., 0]
    return torch.stack([row[: len(label)].sum() for row, label in zip(chosen, labels, strict=True)]).log_softmax(0)


def timed(work):
    start = time.perf_counter()
    return np.array(work()), time.perf_counter() - start


def main(options):
    data = DataConfig(train=options.data)
    run = open_model(Config(options.model, dtype=options.dtype, data=data, eval=EvalConfig(limit=options.rows)), None)
    prompts, labels = [question.prompt for question in run.held_out_data()], run.task.label_tokens
    with run._running() as params:
        for _ in range(2):
            ours, our_seconds = timed(lambda: label_log_probs(run.model, params, prompts, labels))

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    peer_log_probs(model, prompts[0], labels)
    theirs, peer_seconds = timed(lambda: [peer_log_probs(model, p, labels) for p in prompts[: options.peer_rows]])

    our_rate, peer_rate = len(ours) / our_seconds, len(theirs) / peer_seconds
    print(f"{len(labels)} labels. Ours: {our_rate:.3f} rows/s. Transformers: {peer_rate:.3f} rows/s.")
    difference = np.abs(np.exp(ours[: len(theirs)]) - np.exp(theirs)).max()
    print(f"{our_rate / peer_rate:.1f}x the speed. The largest difference of a probability is {difference:.1e}.")


if __name__ == "__main__":
    main(tyro.cli(Options))
