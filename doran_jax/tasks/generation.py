"""Batched text generation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from doran_jax.mesh import ROW_AXES, axis_size, put_rows
from doran_jax.models.decode import PROMPT_MULTIPLE, decode
from doran_jax.models.llama import Llama
from doran_jax.models.search import NOTHING, Decoding
from doran_jax.trees import Tree


@dataclass(frozen=True)
class Generator:
    model: Llama
    params: Tree
    tokenizer: Any
    stops: Sequence[int]
    batch_size: int

    def tokens(self, prompts: Sequence[Any], decoding: Decoding, seed: int = 0) -> list[list[int]]:
        """Each prompt's continuation, with its stop token. It does not depend on which prompts share a batch."""
        shards = axis_size(*ROW_AXES)
        batches = -(-len(prompts) // self.batch_size)
        rows = -(-len(prompts) // (batches * shards)) * shards
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        continuations: dict[int, list[int]] = {}
        for start in tqdm(range(0, len(order), rows), desc="Generating", leave=False, disable=None):
            indices = order[start : start + rows]
            padded = np.full((rows, _padded_length(len(prompts[indices[0]]))), NOTHING, np.int32)
            seeds = np.full((rows, 2), seed % 2**32, np.uint32)
            for row, index in enumerate(indices):
                padded[row, -len(prompts[index]) :], seeds[row, 1] = prompts[index], index
            stops = np.array(self.stops, np.int32)
            made = np.asarray(decode(self.model, decoding, self.params, put_rows(padded), stops, put_rows(seeds)))
            continuations |= {index: row[row != NOTHING].tolist() for index, row in zip(indices, made, strict=False)}
        return [continuations[index] for index in range(len(prompts))]

    def texts(self, prompts: Sequence[Any], decoding: Decoding, seed: int = 0) -> list[str]:
        return [self.text(tokens) for tokens in self.tokens(prompts, decoding, seed)]

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.stops])


def _padded_length(length: int) -> int:
    """Steps grow with the length, so that long prompts do not each compile a shape of their own."""
    step = max(PROMPT_MULTIPLE, 2 ** (length.bit_length() - 2))
    return -(-length // step) * step
