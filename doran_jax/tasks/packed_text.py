"""Text as packed rows: batches for training, and log-probabilities for scoring."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tqdm import tqdm

from doran_jax.data.text.corpus import Corpus
from doran_jax.data.text.encoding import Example
from doran_jax.data.text.packing import Rows, group_into_rows, lexicographic_order, pack
from doran_jax.mesh import ROW_AXES, axis_size
from doran_jax.models.llama import Context, Llama
from doran_jax.ops import backend
from doran_jax.ops.cross_entropy import target_log_probs
from doran_jax.tasks.resumable import UNSAVED, Resumable
from doran_jax.tasks.scoring import score_batches
from doran_jax.tasks.task import Batch, TrainingData
from doran_jax.trees import Tree, split_rows

LENGTH_MULTIPLE = 32
SCORING_LENGTH = 512
SCORED_AT_ONCE = 2048
"""Bounds the packer's work, which is quadratic in the examples that it is given."""


def entry_log_probs(model: Llama, params: Tree, rows: Rows) -> Float[Array, "rows length"]:
    context = Context.of_trees(rows.positions, rows.subtree_end)  # type: ignore[arg-type]
    hidden, _ = model.apply({"params": params}, rows.tokens, context, method=model.hidden)
    count = (jnp.asarray(rows.weights) > 0).sum(1).max()
    sources = jax.vmap(operator.getitem)(hidden, jnp.asarray(rows.sources))
    return target_log_probs(sources, model.unembedding(params), jnp.asarray(rows.targets), count, model.compute.dtype)


def score(model: Llama, params: Tree, examples: Sequence[Example], resumable: Resumable = UNSAVED) -> list[np.ndarray]:
    """The log-probabilities of each example's supervised tokens."""
    scores: dict[int, np.ndarray] = {}
    with tqdm(total=len(examples), desc="Scoring", leave=False, disable=None) as progress:
        for length, indices in _scoring_groups(examples):
            tokens_at_once = backend.current().scoring_tokens // 2
            at_once = axis_size(*ROW_AXES) * max(tokens_at_once // max(length, SCORING_LENGTH), 1)
            rows, entries = pack([examples[index] for index in indices], length, at_once)
            log_probs = resumable.once(rows, functools.partial(_score_rows, model, params, rows, at_once))
            scores |= {index: log_probs[entry] for index, entry in zip(indices, entries, strict=True)}
            progress.update(len(indices))
    return [scores[index] for index in range(len(examples))]


def _scoring_groups(examples: Sequence[Example]) -> Iterator[tuple[int, list[int]]]:
    """Row lengths, each with examples that are packed together. A long example lengthens no short one's row."""
    sizes = np.array([len(example.tokens) for example in examples])
    order = np.array(lexicographic_order(examples))
    doublings = np.ceil(np.log2(np.maximum(sizes[order] / SCORING_LENGTH, 1)))
    for doubling in np.unique(doublings):
        members = order[doublings == doubling]
        length = _round_up(int(max(sizes[members].max(), min(sizes[members].sum(), SCORING_LENGTH))))
        for start in range(0, len(members), SCORED_AT_ONCE):
            yield length, members[start : start + SCORED_AT_ONCE].tolist()


def _score_rows(model: Llama, params: Tree, rows: Rows, at_once: int) -> np.ndarray:
    return np.concatenate(list(score_batches(entry_log_probs, model, params, split_rows(rows, at_once))))


def _round_up(length: int) -> int:
    return -(-length // LENGTH_MULTIPLE) * LENGTH_MULTIPLE


class PackedText(TrainingData):
    def __init__(self, corpus: Corpus, tokenizer: Any) -> None:
        self.corpus, self.tokenizer = corpus, tokenizer

    def __len__(self) -> int:
        return len(self.corpus)

    def fingerprint(self) -> str:
        return self.corpus.fingerprint()

    def row_counts(self, batches: Sequence[np.ndarray]) -> dict[int, list[int]]:
        shortest = _round_up(self.corpus.longest)
        lengths = [shortest, *(length for length in range(64, 769, 64) if length > shortest)]
        return {length: [len(group_into_rows(self._take(batch), length)) for batch in batches] for length in lengths}

    def batch(self, indices: np.ndarray, step: int, rows: int, length: int) -> Batch:
        examples = self._take(indices)
        packed = pack(examples, length, rows).rows
        counts = {"examples": len(examples), "tokens": sum(len(example.tokens) for example in examples)}
        return Batch(packed, float(packed.weights.sum()), counts | {"computed_tokens": packed.tokens.size})

    def preview(self, batches: Sequence[np.ndarray], rows: int, length: int) -> dict[str, Any]:
        made = [self.batch(indices, 1, rows, length) for indices in batches]
        tokens, supervised, _ = self.corpus[0]
        edges = np.flatnonzero(np.diff(supervised)) + 1
        spans = [self.tokenizer.decode(span) for span in np.split(tokens, edges)]
        return {
            "examples": len(self),
            "tokens": len(self.corpus.tokens),
            "supervised_tokens": int(self.corpus.supervised.sum()),
            "longest_example": self.corpus.longest,
            "overlong_rows": self.corpus.overlong,
            "packing_efficiency": sum(b.counts["tokens"] for b in made) / sum(b.rows.tokens.size for b in made),
            "example": "".join(f"⟦{span}⟧" if index % 2 else span for index, span in enumerate(spans)),
        }

    def _take(self, indices: np.ndarray) -> list[Example]:
        return [self.corpus[index] for index in indices]
