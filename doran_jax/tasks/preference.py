"""Direct preference optimization (Rafailov et al., 2023), on pairs of a chosen and a rejected reply."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from doran_jax.data.text.corpus import Corpus
from doran_jax.data.text.example import Example
from doran_jax.data.text.packing import Rows, common_prefix, lay_out, lexicographic_order
from doran_jax.tasks.language import LanguageTask
from doran_jax.tasks.language_evaluation import references_of
from doran_jax.tasks.packed_text import LONGEST_ROOMY_ROW, PackedText, entry_log_probs, score
from doran_jax.tasks.questions import Question
from doran_jax.tasks.resumable import UNSAVED, Resumable
from doran_jax.tasks.task import REFERENCE, Evaluation
from doran_jax.trees import Tree


def pair_scores(log_ratios: Float[Any, "*pairs 2"], beta: float) -> dict[str, Float[Array, "*pairs"]]:
    """Equation 7 of the paper, from `log(policy / reference)` of the chosen and the rejected reply."""
    chosen, rejected = jnp.moveaxis(beta * jnp.asarray(log_ratios), -1, 0)
    margin = chosen - rejected
    return {"loss": -jax.nn.log_sigmoid(margin), "margin": margin, "accuracy": margin > 0, "chosen_reward": chosen}


class Pair(NamedTuple):
    tokens: np.ndarray
    """For the packer: the chosen example, then tokens that match nothing, one for each slot that the other adds."""
    sides: tuple[Example, Example]


@struct.dataclass
class PairRows:
    text: Rows
    replies: Bool[np.ndarray, "rows pairs 2 length"]
    """Which prediction entries make up each pair's chosen and rejected reply."""
    weights: Float[np.ndarray, "rows pairs"]
    beta: float = struct.field(pytree_node=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedPairs(PackedText):
    """The corpus has each chosen example before its rejected one. Both lie in one row, after one prompt."""

    batch_size: int
    beta: float
    share: bool
    """Whether a pair has its prompt once. That decides the pair's length, so it is the same in every row."""

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(self._pair(index).tokens) for index in range(len(self.corpus) // 2)])

    def first_example(self) -> str:
        chosen, rejected = self._pair(0).sides
        return f"{self._marked(chosen)}\nIt is preferred to:\n{self._marked(rejected)}"

    def _pair(self, index: int) -> Pair:
        chosen, rejected = self.corpus[2 * index], self.corpus[2 * index + 1]
        shared = common_prefix(chosen, rejected) if self.share else 0
        added = len(rejected.tokens) - shared
        return Pair(np.pad(chosen.tokens, (0, added), constant_values=-1 - index), (chosen, rejected))

    def _take(self, indices: np.ndarray) -> list[Any]:
        return [self._pair(index) for index in indices.tolist()]

    def _count_tokens(self, pairs: list[Any]) -> int:
        return sum(len(side.tokens) for pair in pairs for side in pair.sides)

    def _lay_out(self, groups: list[list[Any]], length: int) -> Any:
        replies = np.zeros((len(groups), self.batch_size, 2, length), bool)
        rows = []
        for row, pairs in enumerate(groups):
            sides = [side for pair in pairs for side in pair.sides]
            packed, _ = lay_out(sides, [lexicographic_order(sides)], length, self.share)
            rows.append(packed.rows)
            for index, (_, entries) in enumerate(packed.entries):
                replies[row, index // 2, index % 2, entries] = True
        text = Rows(*map(np.concatenate, zip(*rows, strict=True)))
        return PairRows(text, replies, np.array(replies.any((2, 3)), np.float32), self.beta)


class PreferenceTask(LanguageTask):
    """Its parameters hold the reference model's under `REFERENCE`. Held-out rows that are no pairs score as usual."""

    has_reference = True

    def _packed(self, corpus: Corpus) -> PackedText:
        share = self.pretrained.arch.shares_prefixes(2 * corpus.longest + LONGEST_ROOMY_ROW)
        batch_size, beta = self.config.examples_per_step, self.config.dpo.beta
        return PackedPairs(corpus, self._tokenizer, lambda _: share, batch_size=batch_size, beta=beta, share=share)

    @staticmethod
    def loss(model: Any, params: Tree, rows: Any) -> tuple[Array, dict[str, Array]]:
        reference = jax.lax.stop_gradient(entry_log_probs(model, params[REFERENCE], rows.text))
        # The reference's pass ends first, so that its activations are not held beside those that are trained on.
        reference, text = jax.lax.optimization_barrier((reference, rows.text))
        by_entry = entry_log_probs(model, params, text) - reference
        scores = pair_scores(jnp.where(rows.replies, by_entry[:, None, None], 0).sum(-1), rows.beta)
        sums = {name: (values * rows.weights).sum() for name, values in scores.items()}
        return sums.pop("loss"), sums

    def validation_losses(self, params: Tree, sample: list[Question]) -> dict[str, float]:
        if not sample[0].record.rejected:
            return super().validation_losses(params, sample)
        return {f"eval_{name}": float(each.mean()) for name, each in self._scores(params, sample, UNSAVED).items()}

    def evaluate(self, params: Tree, held_out: list[Question], resumable: Resumable) -> Evaluation:
        if not held_out[0].record.rejected:
            return super().evaluate(_policy(params), held_out, resumable)
        scores = self._scores(params, held_out, resumable)
        results: dict[str, Any] = {name: float(each.mean()) for name, each in scores.items()}
        predictions = [_prediction(q, margin) for q, margin in zip(held_out, scores["margin"].tolist(), strict=True)]
        summary = (
            f"Held-out loss {results['loss']:.4f} on {len(held_out)} pairs, of which {results['accuracy']:.1%} are "
            f"ranked right, by a mean margin of {results['margin']:.3f}."
        )
        return Evaluation(
            results | {"examples": len(held_out), "overlap": self._overlap(held_out)}, predictions, summary
        )

    def _scores(self, params: Tree, pairs: list[Question], resumable: Resumable) -> dict[str, np.ndarray]:
        def log_likelihoods(params: Tree, resumable: Resumable) -> np.ndarray:
            return np.array([each.sum(dtype=float) for each in score(self.model(), params, sides, resumable)])

        sides = references_of(pairs)
        # Saved parts are known by their rows alone, so only one of the two models can have them.
        log_ratios = log_likelihoods(_policy(params), resumable) - log_likelihoods(params[REFERENCE], UNSAVED)
        return jax.device_get(pair_scores(log_ratios.reshape(-1, 2), self.config.dpo.beta))


def _policy(params: Tree) -> Tree:
    return {name: params[name] for name in params if name != REFERENCE}


def _prediction(question: Question, margin: float) -> dict[str, Any]:
    chosen, rejected = question.record.response, (question.record.rejected or {})["content"]
    outcome = {"prediction": chosen if margin > 0 else rejected, "correct": margin > 0, "margin": margin}
    return question.prediction("preference", chosen, outcome)
