"""Scores every label after a prompt in one pass: a row is the prompt, followed by a prefix tree of the labels."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.special import log_softmax
from tqdm import tqdm

from doran_jax.data.text.example import Example
from doran_jax.data.text.packing import Rows
from doran_jax.mesh import ROW_AXES, axis_size
from doran_jax.models.llama import Llama
from doran_jax.ops import backend
from doran_jax.tasks.packed_text import round_up, score, score_rows
from doran_jax.tasks.resumable import UNSAVED, Resumable
from doran_jax.trees import Tree, split_rows

PROMPTS_SAVED_AT_ONCE = 256


class LabelTree:
    """Unlike in `packing`, a label's last token gets no slot, since nothing is predicted from it."""

    def __init__(self, labels: Sequence[Sequence[int]]) -> None:
        paths = [[tuple(label[:size]) for size in range(1, len(label) + 1)] for label in labels]
        nodes = sorted({prefix for path in paths for prefix in path[:-1]})  # Sorted order is depth first.
        slots = {prefix: slot for slot, prefix in enumerate([(), *nodes], start=-1)}
        self.tokens = np.array([node[-1] for node in nodes], np.int32)
        self.depths = np.array([len(node) - 1 for node in nodes], np.int32)
        self.subtree_end = np.zeros(len(nodes), np.int32)
        for node in nodes:
            self.subtree_end[[slots[node[: size + 1]] for size in range(len(node))]] = slots[node] + 1
        entries = {prefix: entry for entry, prefix in enumerate(dict.fromkeys(itertools.chain(*paths)))}
        self.sources = np.array([slots[prefix[:-1]] for prefix in entries], np.int32)
        self.targets = np.array([prefix[-1] for prefix in entries], np.int32)
        self.path_entries = [entries[prefix] for prefix in itertools.chain(*paths)]
        self.path_starts = np.cumsum([0, *map(len, paths[:-1])])

    def row_length(self, prompt: np.ndarray) -> int:
        return round_up(len(prompt) + len(self.tokens))

    def row(self, prompt: np.ndarray) -> Rows:
        start, end = len(prompt), len(prompt) + len(self.tokens)
        padding = np.arange(end, self.row_length(prompt))
        return Rows(
            tokens=np.concatenate([prompt, self.tokens, 0 * padding], dtype=np.int32),
            positions=np.concatenate([np.arange(start), start + self.depths, 0 * padding], dtype=np.int32),
            subtree_end=np.concatenate([np.full(start, end), start + self.subtree_end, padding + 1], dtype=np.int32),
            sources=start + self.sources,
            targets=self.targets,
            weights=np.ones(len(self.targets), np.float32),
        )

    def totals(self, log_probs: Float[np.ndarray, "rows entries"]) -> Float[np.ndarray, "rows labels"]:
        return np.add.reduceat(log_probs[:, self.path_entries], self.path_starts, axis=1, dtype=np.float64)


def label_log_probs(
    model: Llama,
    params: Tree,
    prompts: Sequence[np.ndarray],
    labels: Sequence[Sequence[int]],
    resumable: Resumable = UNSAVED,
) -> Float[np.ndarray, "prompts labels"]:
    """Each label's likelihood, with its end token, as a share of all the labels'."""
    tree = LabelTree(labels)
    if not model.arch.shares_prefixes(max(map(tree.row_length, prompts), default=0)):
        return log_softmax(_label_by_label(model, params, prompts, labels, resumable), axis=1)

    def score_labels(rows: Rows, at_once: int) -> np.ndarray:
        return tree.totals(score_rows(model, params, rows, at_once))

    totals = np.zeros((len(prompts), len(tree.path_starts)))
    lengths, shards = np.array([tree.row_length(prompt) for prompt in prompts]), axis_size(*ROW_AXES)
    with tqdm(total=len(prompts), desc="Scoring labels", leave=False, disable=None) as progress:
        for length in np.unique(lengths).tolist():
            members = np.flatnonzero(lengths == length)
            at_once = shards * max(min(backend.current().scoring_tokens // 2 // length, len(members) // shards), 1)
            for chunk in split_rows(members, max(PROMPTS_SAVED_AT_ONCE // at_once, 1) * at_once):
                filled = np.pad(chunk, (0, -len(chunk) % at_once), mode="edge")
                rows = Rows(*map(np.stack, zip(*(tree.row(prompts[index]) for index in filled), strict=True)))
                totals[chunk] = resumable.once(rows, functools.partial(score_labels, rows, at_once))[: len(chunk)]
                progress.update(len(chunk))
    return log_softmax(totals, axis=1)


def _label_by_label(
    model: Llama, params: Tree, prompts: Sequence[np.ndarray], labels: Sequence[Sequence[int]], resumable: Resumable
) -> Float[np.ndarray, "prompts labels"]:
    totals = []
    for start in range(0, len(prompts), PROMPTS_SAVED_AT_ONCE):
        examples = [
            Example(np.append(prompt, label), np.arange(len(prompt) + len(label)) >= len(prompt))
            for prompt, label in itertools.product(prompts[start : start + PROMPTS_SAVED_AT_ONCE], labels)
        ]
        totals += [log_probs.sum(dtype=float) for log_probs in score(model, params, examples, resumable)]
    return np.reshape(totals, (len(prompts), len(labels)))
