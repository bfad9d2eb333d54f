"""PEFT's adapters as the reference for ours."""

import re
from unittest import mock

import numpy as np
import peft
import tiny
import torch
import transformers

import doran_jax
from doran_jax import Config
from doran_jax.config import PROJECTIONS
from doran_jax.data.text.example import Example
from doran_jax.data.text.packing import pack
from doran_jax.runs.loading import open_model

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
PEFT_LEAVES = {"a": "lora_A.default.weight", "b": "lora_B.default.weight", "m": "lora_magnitude_vector.default.weight"}


def peft_model(base, out, **options):
    """With b != 0, a perturbed magnitude and alpha != r."""
    options = {"r": 3, "lora_alpha": 5, "target_modules": [f"{name}_proj" for name in PROJECTIONS]} | options
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(out)
    return model


def imported(folder, adapter, **settings):
    return open_model(Config(model=str(folder), dtype="float32", **settings), str(adapter))


def assert_leaves_match(run, tree, theirs, value_of, atol):
    """The parts of a fused matrix have their own rows of `b` and `m`, and copies of `a`, whose gradients add up."""
    pretrained = run.task.pretrained
    names = {module: pretrained.family.module_name(f"{module}/kernel") for module in tree["kernels"]}
    for module, leaves in tree["kernels"].items():
        parts = [tree["kernels"][other] for other in names if names[other] == names[module]]
        for leaf in leaves.keys() & PEFT_LEAVES:
            parameter = theirs.get_parameter(
                f"base_model.model.{names[module].removesuffix('weight')}{PEFT_LEAVES[leaf]}"
            )
            actual, expected = leaves[leaf], value_of(parameter).detach().numpy()
            if len(parts) > 1 and leaf == "a":
                actual = sum(part["a"] for part in parts)
            elif len(parts) > 1:
                expected = expected[pretrained.rows[f"{module}/kernel"]]
            np.testing.assert_allclose(actual.T, expected, atol=atol, err_msg=f"{module}/{leaf}")


def assert_loss_and_gradient_match(run, theirs, atol=1e-5, lengths=(16, 11, 16, 5)):
    """Ours on packed rows that share a prefix, and theirs on one sequence to a row."""
    sequences = [row[:length] for row, length in zip(tiny.tokens(4, max(lengths)), lengths, strict=True)]
    sequences[1][:7] = sequences[0][:7]
    length = 2 * max(lengths)
    examples = [Example(tokens, np.arange(len(tokens)) > 0) for tokens in sequences]
    rows = pack(examples, length, share=run.model.arch.shares_prefixes(length)).rows
    loss, gradient = tiny.loss_and_gradient(run.model, run.base, run.adapter, run.adapter_config, [rows])
    alone = [torch.tensor(tokens)[None] for tokens in sequences]
    losses = [theirs.train()(input_ids=tokens, labels=tokens).loss * (tokens.shape[1] - 1) for tokens in alone]
    expected = sum(losses) / (sum(lengths) - len(lengths))
    expected.backward()
    assert abs(loss - expected.item()) < 1e-4
    assert_leaves_match(run, gradient, theirs, lambda parameter: parameter.grad, atol)


def logits_of(run_folder, inputs):
    run = doran_jax.load_run(run_folder, dtype="float32")
    return tiny.logits(run.model, run.params, inputs)


def run_card(export, base):
    """Runs the code in an export's README.md, with its two blanks filled in, and returns the model."""
    code = re.search(r"```python\n(.*?)```", (export / "README.md").read_text(), re.DOTALL)[1]
    # In eval mode on such a CPU, bitsandbytes would repack its weights for a kernel of lower precision.
    with mock.patch("bitsandbytes.nn.modules.has_avx512bf16", return_value=False):
        exec(code.replace("OWNER/NAME", str(export)).replace("BASE_MODEL", str(base)), names := {})
    return names["model"]


def in_bitsandbytes(folder, settings=None, dtype="float32", kind=transformers.AutoModelForCausalLM):
    quantization = {"quantization_config": transformers.BitsAndBytesConfig(**settings)} if settings else {}
    return kind.from_pretrained(folder, dtype=dtype, device_map="cpu", **quantization).train()
