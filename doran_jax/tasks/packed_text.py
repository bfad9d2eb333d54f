"""Text as packed rows: batches for training, and log-probabilities for scoring."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tqdm import tqdm

from doran_jax.data.order import Batch
from doran_jax.data.text.corpus import Corpus
from doran_jax.data.text.example import Example
from doran_jax.data.text.packing import Rows, group_into_rows, lay_out_rows, lexicographic_order, pack
from doran_jax.mesh import ROW_AXES, axis_size
from doran_jax.models.context import Context
from doran_jax.models.llama import Llama
from doran_jax.ops import backend
from doran_jax.ops.cross_entropy import target_log_probs
from doran_jax.tasks.resumable import UNSAVED, Resumable
from doran_jax.tasks.scoring import score_batches
from doran_jax.tasks.training_data import MicroRows, RowShape, TrainingData, is_local
from doran_jax.trees import Tree, split_rows

LENGTH_MULTIPLE = 32
FREE_LENGTH = 512
"""Up to this length a row costs little more for each token, so only rare outliers get rows of their own."""
SHORTEST_SPLIT = 128
LONGEST_ROOMY_ROW = 768
"""Of the rows that are longer than any example, so as to hold several."""
SCORING_LENGTH = 512
SCORED_AT_ONCE = 2048
"""Bounds the packer's work, which is quadratic in the examples that it is given."""


def entry_log_probs(model: Llama, params: Tree, rows: Rows) -> Float[Array, "rows length"]:
    context = Context.of_trees(rows.positions, rows.subtree_end)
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
            share = model.arch.shares_prefixes(length)
            rows, entries = pack([examples[index] for index in indices], length, at_once, share)
            log_probs = resumable.once(rows, functools.partial(score_rows, model, params, rows, at_once))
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
        length = round_up(int(max(sizes[members].max(), min(sizes[members].sum(), SCORING_LENGTH))))
        for start in range(0, len(members), SCORED_AT_ONCE):
            yield length, members[start : start + SCORED_AT_ONCE].tolist()


def score_rows(model: Llama, params: Tree, rows: Rows, at_once: int) -> np.ndarray:
    return np.concatenate(list(score_batches(entry_log_probs, model, params, split_rows(rows, at_once))))


def round_up(length: int) -> int:
    return -(-length // LENGTH_MULTIPLE) * LENGTH_MULTIPLE


@dataclasses.dataclass(frozen=True)
class PackedText(TrainingData):
    corpus: Corpus
    tokenizer: Any
    shares_prefixes: Callable[[int], bool] = lambda length: True
    """In rows of a length."""
    sizes: tuple[int, int] | None = None
    """For one class of lengths: its examples are longer than the first, and at most the second."""

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The slots that each example takes in a row of its own."""
        return np.diff(self.corpus.offsets)

    def fingerprint(self) -> str:
        return self.corpus.fingerprint()

    def length_classes(self) -> list["PackedText"]:
        """Halves the longest length for as long as that spares much of the data a long row."""
        sizes = self.lengths
        bounds = [int(sizes.max())]
        while bounds[0] > SHORTEST_SPLIT:
            shorter = sizes[sizes <= bounds[0] // 2]
            if bounds[0] > FREE_LENGTH:
                worth_compiling = shorter.sum() > sizes.sum() / 4
            else:
                worth_compiling = len(shorter) > 0.99 * (sizes <= bounds[0]).sum()
            if not worth_compiling:
                break
            bounds.insert(0, int(shorter.max()))
        return [dataclasses.replace(self, sizes=pair) for pair in itertools.pairwise([0, *bounds])]

    def row_counts(self, batches: Sequence[np.ndarray]) -> dict[int, list[int]]:
        low, high = self.sizes or (0, int(self.lengths.max()))
        members = [[e for e in self._take(batch) if low < len(e.tokens) <= high] for batch in batches]
        roomier = [] if low else [length for length in range(64, LONGEST_ROOMY_ROW + 1, 64) if length > round_up(high)]
        return {
            length: [
                len(group_into_rows(examples, length, self.shares_prefixes(length))) if examples else 1
                for examples in members
            ]
            for length in [round_up(high), *roomier]
        }

    def batch(self, indices: np.ndarray, step: int, shapes: Sequence[RowShape], local_shards: np.ndarray) -> Batch:
        examples = self._take(indices)
        counts = {"examples": len(examples), "tokens": self._count_tokens(examples), "computed_tokens": 0}
        micro_batches = []
        for index, groups in _rows_by_shape(examples, shapes, self.shares_prefixes):
            shape = shapes[index]
            mine = is_local(len(groups), shape, local_shards)
            rows = self._lay_out(
                [group if local else [] for group, local in zip(groups, mine, strict=True)], shape.length
            )
            micro_batches += [MicroRows(part, index) for part in split_rows(rows, shape.rows)]
            counts["computed_tokens"] += len(groups) * shape.length
        return Batch(micro_batches, counts)

    def blank_rows(self, shape: RowShape) -> Rows:
        return self._lay_out([[]] * shape.rows, shape.length)

    def preview(self, batches: Sequence[np.ndarray], shapes: Sequence[RowShape]) -> dict[str, Any]:
        counts = [self.batch(indices, 1, shapes, np.zeros(1, bool)).counts for indices in batches]
        return {
            "examples": len(self),
            "tokens": len(self.corpus.tokens),
            "supervised_tokens": int(self.corpus.supervised.sum()),
            "longest_example": self.corpus.longest,
            "overlong_rows": self.corpus.overlong,
            "packing_efficiency": sum(c["tokens"] for c in counts) / sum(c["computed_tokens"] for c in counts),
            "example": self.first_example(),
        }

    def first_example(self) -> str:
        return self._marked(self.corpus[0])

    def _marked(self, example: Example) -> str:
        edges = np.flatnonzero(np.diff(example.supervised)) + 1
        spans = [self.tokenizer.decode(span) for span in np.split(example.tokens, edges)]
        return "".join(f"⟦{span}⟧" if index % 2 else span for index, span in enumerate(spans))

    def _take(self, indices: np.ndarray) -> list[Example]:
        return [self.corpus[index] for index in indices]

    def _count_tokens(self, examples: list[Example]) -> int:
        return sum(len(example.tokens) for example in examples)

    def _lay_out(self, groups: list[list[Example]], length: int) -> Rows:
        return lay_out_rows(groups, length, self.shares_prefixes(length))


def _rows_by_shape(
    examples: list[Example], shapes: Sequence[RowShape], shares_prefixes: Callable[[int], bool]
) -> Iterator[tuple[int, list[list[Example]]]]:
    """Each shape's index and its rows. Long rows are used only if an example needs one, and short ones fill them up."""
    for index in reversed(range(len(shapes))):
        shape = shapes[index]
        fits_shorter = max((shorter.length for shorter in shapes[:index]), default=0)
        if all(len(example.tokens) <= fits_shorter for example in examples):
            continue
        members = group_into_rows(examples, shape.length, shares_prefixes(shape.length))
        groups = [[examples[member] for member in group] for group in members]
        last = max(row for row, group in enumerate(groups) if any(len(e.tokens) > fits_shorter for e in group))
        count = (last // shape.multiple + 1) * shape.multiple
        yield index, (groups + [[]] * count)[:count]
        examples = list(itertools.chain(*groups[count:]))
