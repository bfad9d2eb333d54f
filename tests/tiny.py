"""Tiny random models, made and saved by transformers, and ways to run the command line on them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import tokenizers
from PIL import Image

import doran_jax
from doran_jax.cli import main
from doran_jax.data.order import Batch
from doran_jax.tasks.language import LanguageTask
from doran_jax.tasks.training_data import MicroRows, TrainingLoss
from doran_jax.trees import by_path

ROOT = Path(__file__).parent.parent
KEEP_GRADIENT = optax.trace(decay=0)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def tokenizer(chat_template=CHAT_TEMPLATE):
    """One token for each byte. It adds BOS, and pads with EOS."""
    import transformers

    special = ["<s>", "</s>", "<turn>", "<end>"]
    vocabulary = special + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )


def randomise(model, seed):
    """Biases and norms too, which would otherwise be zeros and ones that hide mistakes."""
    import torch

    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_scale = "norm" in name and name.endswith("weight") and bool(parameter.any())  # Gemma's adds its own 1.
        parameter.data = torch.randn_like(parameter) * 0.2 + is_scale
    return model


def language_model(folder, kind="llama", seed=0, shard_size="1GB", dtype="float32", **settings):
    import torch
    import transformers

    if "vision_config" in settings:
        text = SHAPE | settings.pop("text_config")
        config = transformers.AutoConfig.for_model(kind, text_config=text, **settings)
        model = randomise(transformers.AutoModelForImageTextToText.from_config(config), seed)
    else:
        config = transformers.AutoConfig.for_model(kind, **SHAPE | settings)
        model = randomise(transformers.AutoModelForCausalLM.from_config(config), seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer().save_pretrained(folder)
    return Path(folder)


def vision_model(folder, kind="ViTModel", **saving):
    import transformers

    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.ViTConfig(image_size=16, patch_size=4, **shape)
    randomise(getattr(transformers, kind)(config), seed=0).save_pretrained(folder, **saving)
    processor = {"size": 16, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(processor))
    return Path(folder)


COLOURS = {"blue": (30, 30, 200), "dark green": (20, 120, 20), "red": (200, 30, 30)}


def photos(folder, count, seed):
    """Class folders of noisy colour patches, of many shapes."""
    draw = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = draw.normal(colour, 40, (*draw.integers(12, 40, 2), 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


def reference(folder, kind="AutoModelForCausalLM"):
    import torch
    import transformers

    model, loading = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.eval()


def torch_logits(model, inputs):
    import torch

    with torch.no_grad():
        return model(torch.tensor(np.asarray(inputs))).logits.numpy()


def logits(model, params, inputs):
    return np.asarray(jax.jit(model.apply)({"params": params}, inputs))


def tokens(rows=2, length=24, seed=0):
    return np.random.default_rng(seed).integers(4, 260, (rows, length))


PROMPTS = [tokens(1, length, seed=length)[0].tolist() for length in (3, 70, 11, 1, 20, 33, 5, 64, 9)]
STOPS = list(range(1, 272, 5))  # Many, so that sequences end at different steps.


def torch_continuations(model, prompts, beams):
    import torch

    settings = {"max_new_tokens": 14, "eos_token_id": STOPS, "pad_token_id": 0, "num_beams": beams, "do_sample": False}
    found = [model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist() for prompt in prompts]
    assert len({len(tokens) for tokens in found}) > 1
    return found


def perturbed(adapter, seed=0, scale=0.1):
    """Away from its start, where b = 0 and a gain of 1 would hide mistakes."""
    draw = np.random.default_rng(seed)
    return jax.tree.map(
        lambda leaf, label: leaf + (label != "frozen") * scale * draw.standard_normal(leaf.shape).astype(leaf.dtype),
        adapter,
        doran_jax.labels(adapter),
    )


def assert_trees_close(actual, expected, rtol=0, atol=0):
    actual, expected = by_path(actual), by_path(expected)
    assert actual.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(actual[path], expected[path], rtol=rtol, atol=atol, err_msg=path)


def sums(count):
    pairs = [(index * 7 % 13, index * index % 101) for index in range(count)]
    return [{"prompt": f"What is {a} + {b}? ", "completion": str(a + b)} for a, b in pairs]


def pairs(count, start=0):
    """The chosen reply is in digits, and the rejected one in letters. Some share their opening."""
    return [
        {
            "prompt": f"Count {n}: ",
            "chosen": f"{'= ' * (n % 2)}{n * 7 % 10}{n % 3}",
            "rejected": "= " + "xyz"[: 1 + n % 3],
        }
        for n in range(start, start + count)
    ]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def losses(run):
    return [row["loss"] for row in read_rows(run / "metrics.jsonl")]


def adapter_of(run):
    return jax.device_get(doran_jax.load_run(str(run)).adapter)


def doran(*arguments):
    main([str(argument) for argument in arguments])


def refusal(*arguments):
    """The message with which a command fails."""
    with pytest.raises(SystemExit) as stopped:
        doran(*arguments)
    assert stopped.value.code
    return str(stopped.value.code)


AS_PROGRAM = "import doran_jax.lazy; doran_jax.lazy.is_program = True\n"
TRAIN_EACH = """
import json, sys
from doran_jax.cli import main
for flags in json.loads(sys.argv[1]):
    main(["train", *flags])
"""


def spawn(*arguments, devices=1, code="from doran_jax.cli import program; program()"):
    """The command line, or other code, in a process of its own with simulated devices."""
    return subprocess.Popen(
        [sys.executable, "-c", AS_PROGRAM + code, *map(str, arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, succeeds=True):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert (process.returncode == 0) == succeeds, output
    return output


def loss_and_gradient(model, base, adapter, config, micro_batches):
    """Of one step of `fit` on packed rows. The optimizer keeps the gradient as its state."""
    batch = Batch([MicroRows(rows, 0) for rows in micro_batches], {})
    loss = TrainingLoss(LanguageTask.loss, (model,))
    run = doran_jax.fit(loss, base, adapter, KEEP_GRADIENT, lambda step: batch, config=config, steps=1)
    return run.metrics["loss"], jax.device_get(optax.tree.get(run.optimizer, "trace"))
