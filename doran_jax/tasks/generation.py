"""Batched text generation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from doran_jax.data.text.encoding import Example
from doran_jax.data.text.packing import deal_into_rows, lay_out, tree_size
from doran_jax.mesh import ROW_AXES, axis_size, put_rows
from doran_jax.models.decode import PROMPT_MULTIPLE, decode
from doran_jax.models.llama import Llama
from doran_jax.models.sampling import NOTHING, Decoding
from doran_jax.trees import Tree

ROW_SLOTS = 640
"""Prompts share a cache row only up to about this length, since each pays for attending over all of it."""


@dataclass(frozen=True)
class Generator:
    model: Llama
    params: Tree
    tokenizer: Any
    stops: Sequence[int]
    batch_size: int

    def tokens(self, prompts: Sequence[Any], decoding: Decoding, seed: int = 0) -> list[list[int]]:
        """Each prompt's continuation, with its stop token. It does not depend on which prompts share a batch."""
        size = math.ceil(len(prompts) / math.ceil(len(prompts) / self.batch_size))
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        continuations: dict[int, list[int]] = {}
        for start in tqdm(range(0, len(order), size), desc="Generating", leave=False, disable=None):
            continuations |= self._batch({i: prompts[i] for i in order[start : start + size]}, size, decoding, seed)
        return [continuations[index] for index in range(len(prompts))]

    def texts(self, prompts: Sequence[Any], decoding: Decoding, seed: int = 0) -> list[str]:
        return [self.text(tokens) for tokens in self.tokens(prompts, decoding, seed)]

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.stops])

    def _batch(self, prompts: dict[int, Any], size: int, decoding: Decoding, seed: int) -> dict[int, list[int]]:
        """Shapes follow `size`, so that a short last batch need not compile."""
        examples = [Example(np.asarray(prompt), np.zeros(len(prompt), bool)) for prompt in prompts.values()]
        shards, numbers = axis_size(*ROW_AXES), np.array(list(prompts))
        slots = np.mean([len(prompt) for prompt in prompts.values()]) + decoding.max_new_tokens * decoding.beams
        places = next((n for n in (4, 2) if n * slots <= ROW_SLOTS and n * shards <= size), 1)
        groups = deal_into_rows(examples, math.ceil(size / (places * shards)) * shards)
        longest = max(tree_size([examples[index] for index in group]) for group in groups)
        packed, last_slots = lay_out(examples, groups, _padded_length(longest))
        members = np.array([group + [-1] * (places - len(group)) for group in groups])
        ends = np.where(members < 0, -1, last_slots[members])
        seeds = np.stack(np.broadcast_arrays(seed % 2**32, numbers[members]), axis=-1).astype(np.uint32)
        inputs, stops = put_rows((packed.rows[:3], ends, seeds)), np.array(self.stops, np.int32)
        made = np.asarray(decode(self.model, decoding, self.params, *inputs, stops))
        return {numbers[i]: row[row != NOTHING].tolist() for i, row in zip(members.flat, made, strict=True) if i >= 0}


def _padded_length(length: int) -> int:
    """Steps grow with the length, so that long prompts do not each compile a shape of their own."""
    step = max(PROMPT_MULTIPLE, 2 ** (length.bit_length() - 2))
    return -(-length // step) * step
