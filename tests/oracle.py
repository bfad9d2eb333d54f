"""PEFT's adapters as the reference for ours."""

import re

import numpy as np
import peft
import tiny
import torch

import doran_jax
from doran_jax import Config
from doran_jax.config import PROJECTIONS
from doran_jax.data.text.encoding import Example
from doran_jax.data.text.packing import pack
from doran_jax.runs.loading import open_model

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
    for module, leaves in tree["kernels"].items():
        name = run.task.pretrained.family.module_name(f"{module}/kernel").removesuffix("weight")
        for leaf in leaves.keys() & PEFT_LEAVES:
            expected = value_of(theirs.get_parameter(f"base_model.model.{name}{PEFT_LEAVES[leaf]}"))
            np.testing.assert_allclose(leaves[leaf].T, expected.detach(), atol=atol, err_msg=f"{module}/{leaf}")


def assert_loss_and_gradient_match(run, theirs, atol=1e-5):
    """Ours on packed rows that share a prefix, and theirs on one sequence to a row."""
    tokens = tiny.tokens(4, 16)
    tokens[1, :7] = tokens[0, :7]
    rows = pack([Example(row, np.arange(16) > 0) for row in tokens], 32).rows
    loss, gradient = tiny.loss_and_gradient(run.model, run.base, run.adapter, run.adapter_config, [rows])
    expected = theirs.train()(torch.tensor(tokens), labels=torch.tensor(tokens), use_cache=False).loss
    expected.backward()
    assert abs(loss - expected.item()) < 10 * atol
    assert_leaves_match(run, gradient, theirs, lambda parameter: parameter.grad, atol)


def logits_of(run_folder, inputs):
    run = doran_jax.load_run(run_folder, dtype="float32")
    return tiny.logits(run.model, run.params, inputs)


def run_card(export, base):
    """Runs the code in an export's README.md, with its two blanks filled in, and returns the model."""
    code = re.search(r"```python\n(.*?)```", (export / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("OWNER/NAME", str(export)).replace("BASE_MODEL", str(base)), names := {})
    return names["model"]
