"""PEFT and transformers doing the same work on the same tokens. Prints one JSON object: seconds and work per step."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers
import tyro

from doran_jax.config import DataConfig
from doran_jax.data.corpus import Corpus
from doran_jax.data.encoding import Encoder
from doran_jax.data.order import batch_indices
from doran_jax.data.records import read_records

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Training:
    model: str
    data: Path
    steps: int
    micro_batch: int
    batch_size: int = 32
    rank: int = 32
    dropout: float = 0.05
    targets: tuple[str, ...] = ("q", "v")
    max_length: int = 512
    train_on_prompt: bool = False
    sort: bool = True
    compile: bool = False


def with_dora(model, job, **options):
    config = peft.LoraConfig(
        r=job.rank,
        lora_alpha=2 * job.rank,
        lora_dropout=job.dropout,
        use_dora=True,
        target_modules=[f"{target}_proj" for target in job.targets],
        **options,
    )
    # A bfloat16 adapter is PEFT's fastest, though its default, like ours, is float32.
    model = peft.get_peft_model(model.to(DEVICE), config, autocast_adapter_dtype=False).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)
    return (torch.compile(model, dynamic=True) if job.compile else model), optimizer


def timed_steps(job, model, optimizer, backward):
    """`backward(step)` accumulates one batch's gradient, and returns the tokens or images in it."""
    seconds, work = [], []
    for step in range(1, job.steps + 1):
        start = time.perf_counter()
        work.append(backward(step))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert norm.isfinite()
        seconds.append(time.perf_counter() - start)
    return {"seconds": seconds, "work": work}


def padded(sequences, value, side="right"):
    tensors = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side).to(DEVICE)


def train_text(job: Training):
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.bfloat16)
    model, optimizer = with_dora(model, job)
    data = DataConfig(max_length=job.max_length, train_on_prompt=job.train_on_prompt)
    encoder = Encoder(transformers.AutoTokenizer.from_pretrained(job.model), "alpaca", data)
    corpus = Corpus(encoder.encode(read_records(job.data)))

    def backward(step):
        examples = [corpus[index] for index in batch_indices(len(corpus), job.batch_size, 0, step)]
        examples.sort(key=lambda example: len(example.tokens) * job.sort)
        supervised = sum(int(example.supervised.sum()) for example in examples)
        for start in range(0, len(examples), job.micro_batch):
            part = examples[start : start + job.micro_batch]
            tokens = padded([example.tokens for example in part], 0)
            labels = tokens.masked_fill(padded([example.supervised for example in part], 0) == 0, -100)
            # Padding on the right needs no mask under causal attention, which lets PyTorch use its fused kernel.
            model(input_ids=tokens, labels=labels, num_items_in_batch=supervised, use_cache=False).loss.backward()
        return sum(len(example.tokens) for example in examples)

    return timed_steps(job, model, optimizer, backward)


if __name__ == "__main__":
    print(
        json.dumps(
            tyro.extras.subcommand_cli_from_dict(
                {"train-text": train_text, "x": train_text}, config=(tyro.conf.OmitArgPrefixes,)
            )
        )
    )
