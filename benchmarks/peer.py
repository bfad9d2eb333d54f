"""PEFT DoRA training on the same examples as ours. Prints, for each micro-batch size, its steps as JSON."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
import tyro
from PIL import Image

from doran_jax.config import DataConfig
from doran_jax.data.images.sources import open_images
from doran_jax.data.order import batch_indices
from doran_jax.data.text.corpus import Corpus
from doran_jax.data.text.encoding import Encoder
from doran_jax.data.text.reader import read_records

FUSED = {"q": ("qkv_proj", "in_proj_qkv"), "gate": ("gate_up_proj", "in_proj_z"), "o": ("out_proj",)}
"""What Phi and Qwen3.5 call the same matrices."""
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Job:
    model: str
    data: Path
    steps: int
    micro_batches: tuple[int, ...]
    batch_size: int
    rank: int
    dropout: float
    targets: tuple[str, ...]
    max_length: int
    train_on_prompt: bool = False
    sort: bool = True
    compile: bool = False
    dtype: str = "bfloat16"
    quantize: str | None = None
    """Only nf4."""
    template: str = "alpaca"


def with_dora(model, job, **options):
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    targets = sorted(names & {name for target in job.targets for name in (f"{target}_proj", *FUSED.get(target, ()))})
    config = peft.LoraConfig(r=job.rank, lora_dropout=job.dropout, use_dora=True, target_modules=targets, **options)
    # A bfloat16 adapter is PEFT's fastest, though its default, like ours, is float32.
    model = peft.get_peft_model(model.to(DEVICE), config, autocast_adapter_dtype=False).train()
    return torch.compile(model, dynamic=True) if job.compile else model


def padded(sequences):
    tensors = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True).to(DEVICE)


def read_corpus(job, path):
    data = DataConfig(max_length=job.max_length, train_on_prompt=job.train_on_prompt)
    encoder = Encoder(transformers.AutoTokenizer.from_pretrained(job.model), job.template, data)
    return Corpus(encoder.encode(read_records(path)))


def micro_losses(model, examples, micro_batch):
    """Each micro-batch's part of the examples' mean loss, and its tokens with their padding."""
    supervised = sum(int(example.supervised.sum()) for example in examples)
    for start in range(0, len(examples), micro_batch):
        part = examples[start : start + micro_batch]
        tokens = padded([example.tokens for example in part])
        labels = tokens.masked_fill(padded([example.supervised for example in part]) == 0, -100)
        # Padding on the right needs no mask under causal attention, which lets PyTorch use its fused kernel.
        outputs = model(input_ids=tokens, labels=labels, num_items_in_batch=supervised, use_cache=False)
        yield outputs.loss, tokens.numel()


def text(job, **adapter_options):
    """The model, and a function that accumulates one step's gradient and counts its work."""
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": job.dtype}
    options = {"quantization_config": transformers.BitsAndBytesConfig(**nf4)} if job.quantize else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype, **options)
    model = with_dora(base, job, **adapter_options)
    corpus = read_corpus(job, job.data)

    def backward(step, micro_batch):
        examples = [corpus[index] for index in batch_indices(len(corpus), job.batch_size, 0, step)]
        examples.sort(key=lambda example: len(example.tokens) * job.sort)
        computed = 0
        for loss, tokens in micro_losses(model, examples, micro_batch):
            loss.backward()
            computed += tokens
        return {"tokens": sum(len(example.tokens) for example in examples), "computed_tokens": computed}

    return model, backward


def vision(job):
    images = open_images(str(job.data), "train")
    model = transformers.ViTForImageClassification.from_pretrained(
        job.model, num_labels=len(images.classes), dtype=job.dtype
    )
    processor = transformers.AutoImageProcessor.from_pretrained(job.model)
    model = with_dora(model, job, modules_to_save=["classifier"])

    def backward(step, micro_batch):
        indices = batch_indices(len(images.names), job.batch_size, 0, step)
        for part in np.split(indices, range(micro_batch, len(indices), micro_batch)):
            pixels = processor([Image.open(images.names[index]) for index in part], return_tensors="pt").pixel_values
            labels = torch.tensor([images.classes.index(images.labels[index]) for index in part], device=DEVICE)
            (
                model(pixels.to(DEVICE, getattr(torch, job.dtype)), labels=labels).loss * len(part) / len(indices)
            ).backward()
        return {"examples": len(indices)}

    return model, backward


def main(job):
    is_vision = transformers.AutoConfig.from_pretrained(job.model).model_type == "vit"
    model, backward = (vision if is_vision else text)(job)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)

    def timed(step, micro_batch):
        start = time.perf_counter()
        counts = backward(step, micro_batch)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert norm.isfinite()  # On a GPU, this also waits for the step.
        return counts | {"seconds": time.perf_counter() - start}

    timed(1, job.micro_batches[0])
    if job.steps == 1:
        return print(json.dumps({"first_step_ended": time.time()}))
    print(json.dumps({size: [timed(step, size) for step in range(2, job.steps + 1)] for size in job.micro_batches}))


if __name__ == "__main__":
    main(tyro.cli(Job))
