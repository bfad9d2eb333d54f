"""The rows, images and random models that the benchmarks run on."""

import json
import random
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
from PIL import Image

from doran_jax.files import json_lines, write_json

MIXTURE = {
    "winogrande": 37,
    "hellaswag": 23,
    "social_i_qa": 20,
    "piqa": 9,
    "boolq": 6,
    "openbookqa": 3,
    "ARC-Easy": 1.3,
    "ARC-Challenge": 0.7,
}
"""Percent of the benchmark's 170,000 training rows."""

WORDS = """
the a of to and in he she they was with for on that it his her at then as from into water table man woman dog
house after before because put take make found went small large cold open friend school work hand day time
""".split()  # noqa: SIM905


def commonsense_rows(folder: Path | None, split: str, count: int) -> list[dict[str, str]]:
    """A seeded draw in the mixture's proportions, from a folder of <task>/<split>.json or else made up."""
    draw = random.Random(0)
    tasks = draw.choices(list(MIXTURE), list(MIXTURE.values()), k=count)
    if folder is None:
        return [_made_up_row(task, draw) for task in tasks]
    rows = {task: json.loads((folder / task / f"{split}.json").read_bytes()) for task in MIXTURE}
    return [draw.choice(rows[task]) for task in tasks]


def long_rows(count: int, tokens: int) -> list[dict[str, str]]:
    """Plain text with no common prefix, from three quarters of `tokens` up to it. Each word is one token."""
    draw = random.Random(0)
    return [{"text": _words(draw, draw.randint(tokens * 3 // 4, tokens - 2))} for _ in range(count)]


def write(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text(json_lines(rows), encoding="utf-8")
    return path


def noise_images(folder: Path, count: int) -> Path:
    """Two class folders of JPEGs of about the size of ImageNet's."""
    draw = np.random.default_rng(0)
    for index in range(count):
        (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(draw.integers(0, 255, (48, 64, 3), np.uint8))
        coarse.resize((500, 375)).save(folder / f"{index % 2}/{index}.jpg")
    return folder


def llama_shape(width: int, mlp_width: int, depth: int, heads: int) -> dict:
    shape = {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
    }
    return {"model_type": "llama", "vocab_size": 32000} | shape


LLAMA_7B = llama_shape(4096, 11008, 32, 32)
SHAPES = {
    "7b": LLAMA_7B,
    "13b": llama_shape(5120, 13824, 40, 40),
    "70b": llama_shape(8192, 28672, 80, 64) | {"num_key_value_heads": 8},
    "gemma3-4b": llama_shape(2560, 10240, 34, 8)
    | {"model_type": "gemma3_text", "vocab_size": 262208, "num_key_value_heads": 4, "sliding_window": 1024},
    "smollm3-3b": {"model_type": "smollm3"},
    "phi4-mini": llama_shape(3072, 8192, 32, 24)
    | {"model_type": "phi3", "vocab_size": 200064, "num_key_value_heads": 8, "tie_word_embeddings": True}
    | {"partial_rotary_factor": 0.75, "max_position_embeddings": 131072}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}},
    "qwen3_5-4b": llama_shape(2560, 9216, 32, 16)
    | {"model_type": "qwen3_5_text", "vocab_size": 248320, "tie_word_embeddings": True},
}
"""What is not given is transformers' default. Phi's RoPE factors are made up, since they change no shape."""
NARROW = llama_shape(1024, 3584, 4, 8) | {"vocab_size": 8192, "tie_word_embeddings": True, "num_key_value_heads": 2}
NARROW |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
RANDOM_MODELS = {
    "wide": llama_shape(2048, 5632, 2, 16) | {"tie_word_embeddings": True},
    "gemma3": NARROW | {"model_type": "gemma3_text", "sliding_window_pattern": 4, "sliding_window": 512},
    "smollm3": NARROW | {"model_type": "smollm3"},
    "phi3": NARROW | {"model_type": "phi3", "partial_rotary_factor": 0.75},
    "qwen3_5": NARROW | {"model_type": "qwen3_5_text", "linear_num_value_heads": 16},
}
"""With four layers, the vocabulary is cut too, so that the head is about the share of the work that it really is."""


def random_model(folder: Path, config: dict) -> Path:
    """A bfloat16 checkpoint with random weights, and a tokenizer that gives each word one token."""
    from doran_jax.hub import merged
    from doran_jax.hub.pretrained import Pretrained
    from doran_jax.trees import by_path

    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", {"size": config.get("image_size", 224)})
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"})
    words = ["<unk>", "<s>", "</s>", *WORDS, *MIXTURE, "option1", "option2"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))

    # Drawing seven billion numbers would take minutes, so each tensor repeats one pool from its own offset.
    draw, pretrained = np.random.default_rng(0), Pretrained(str(folder))
    pool = (0.02 * draw.standard_normal(4_000_037, np.float32)).astype(ml_dtypes.bfloat16)

    def weight(path, shape):
        values = np.resize(np.roll(pool, draw.integers(len(pool))), shape[::-1]).T
        return np.ones_like(values) if path.endswith("/scale") else values

    shapes = by_path(pretrained.shapes("bfloat16"))
    merged.write_weights(folder, pretrained, ((path, weight(path, leaf.shape)) for path, leaf in shapes.items()))
    return folder


def _made_up_row(task: str, draw: random.Random) -> dict[str, str]:
    """About the length, and the shared opening, of a real row of `task`."""
    words = {"winogrande": 36, "hellaswag": 150, "piqa": 60, "boolq": 10}.get(task, 48)
    opening = f"{task}: please choose the correct answer to the question:"
    answer = f"option{draw.randint(1, 2)}"
    instruction = f"{opening} {_words(draw, round(words * draw.uniform(0.5, 1.5)))}\n\nAnswer format: option1/option2"
    return {"instruction": instruction, "input": "", "output": f"the correct answer is {answer}", "answer": answer}


def _words(draw: random.Random, count: int) -> str:
    return " ".join(draw.choices(WORDS, k=count))
