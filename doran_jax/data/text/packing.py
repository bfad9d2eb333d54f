"""Packs examples into rows as prefix trees, so that a shared prefix is computed once and little is padding.

Without `share`, for a model that cannot branch, each example has slots of its own.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from doran_jax.data.text.example import Example

BUNDLED_TOKENS = 3


class Rows(NamedTuple):
    """Each array is `[rows, length]`. The first three lay a forest out depth first; the rest list its predictions."""

    tokens: np.ndarray
    positions: np.ndarray
    subtree_end: np.ndarray
    sources: np.ndarray
    """The slot that a target is predicted from, its parent."""
    targets: np.ndarray
    weights: np.ndarray
    """How many examples supervise the target. Zero in the unused entries, which come last."""


class Packed(NamedTuple):
    rows: Rows
    entries: list[tuple[int, np.ndarray]]
    """For each example, its row and the prediction entries of its supervised tokens."""


def pack(examples: Sequence[Example], length: int, multiple: int = 1, share: bool = True) -> Packed:
    """The number of rows is rounded up to `multiple` with empty ones."""
    groups = group_into_rows(examples, length, share)
    return lay_out(examples, groups + [[]] * (-len(groups) % multiple), length, share)[0]


def lay_out(
    examples: Sequence[Example], groups: list[list[int]], length: int, share: bool = True
) -> tuple[Packed, np.ndarray]:
    """One row for each group of indices, which are in lexicographic order. Also gives each example's last slot."""
    shape = (len(groups), length)
    rows = Rows(*np.zeros((5, *shape), np.int32), weights=np.zeros(shape, np.float32))  # type: ignore[misc]
    rows.subtree_end[:] = np.arange(length) + 1
    entries: dict[int, tuple[int, np.ndarray]] = {}
    ends = np.zeros(len(examples), np.int32)
    for row, members in enumerate(groups):
        own, ends[members] = _lay_out_row([examples[index] for index in members], Rows(*(f[row] for f in rows)), share)
        entries |= {index: (row, entry) for index, entry in zip(members, own, strict=True)}
    return Packed(rows, [entries[index] for index in range(len(examples))]), ends


def lay_out_rows(groups: list[list[Example]], length: int, share: bool = True) -> Rows:
    """`lay_out` for groups of the examples themselves."""
    starts = itertools.accumulate(map(len, groups), initial=0)
    indices = [list(range(start, stop)) for start, stop in itertools.pairwise(starts)]
    return lay_out(list(itertools.chain(*groups)), indices, length, share)[0].rows


def group_into_rows(examples: Sequence[Example], length: int, share: bool = True) -> list[list[int]]:
    """Each row's examples, in lexicographic order.

    A row starts with the longest example left. It then takes the one that shares most with it, the longest of those,
    until one or two more can be chosen to fill it as nearly as possible.
    """
    bundles, sizes, neighbours = _bundles(examples, length, share)
    left, groups = np.ones(len(bundles), bool), []
    while left.any():
        members, shared, room = [], np.zeros(len(bundles), int), length
        while (fitting := np.flatnonzero(left & (sizes - shared <= room))).size:
            chosen = fitting[_next_member(sizes[fitting] - shared[fitting], shared[fitting], room, length)]
            members.append(chosen)
            left[chosen], room = False, room - (sizes[chosen] - shared[chosen])
            # In sorted order, two examples share the least that any neighbours between them share.
            shared[chosen + 1 :] = np.maximum(shared[chosen + 1 :], np.minimum.accumulate(neighbours[chosen:]))
            shared[:chosen] = np.maximum(shared[:chosen], np.minimum.accumulate(neighbours[:chosen][::-1])[::-1])
        assert members, "An example is longer than a row."
        groups.append([index for member in sorted(members) for index in bundles[member]])
    return groups


def deal_into_rows(examples: Sequence[Example], rows: int) -> list[list[int]]:
    """As many examples in each row as in any other, give or take one, and nearly as many tokens."""
    groups: list[list[int]] = [[] for _ in range(rows)]
    longest_first = sorted(range(len(examples)), key=lambda index: -len(examples[index].tokens))
    for start in range(0, len(examples), rows):
        groups.sort(key=lambda group: tree_size([examples[index] for index in group]))
        for group, index in zip(groups, longest_first[start : start + rows], strict=False):
            group.append(index)
    return [[group[place] for place in lexicographic_order([examples[i] for i in group])] for group in groups]


def tree_size(examples: Sequence[Example]) -> int:
    ordered = [examples[index] for index in lexicographic_order(examples)]
    return sum(len(example.tokens) for example in ordered) - sum(
        itertools.starmap(common_prefix, itertools.pairwise(ordered))
    )


def lexicographic_order(examples: Sequence[Example]) -> list[int]:
    return sorted(range(len(examples)), key=lambda index: examples[index].tokens.astype(">u4").tobytes())


def _bundles(examples: Sequence[Example], length: int, share: bool) -> tuple[list[list[int]], np.ndarray, np.ndarray]:
    """Ties together examples that differ only at the very end, such as a question's choices, so no row splits them.

    Returns the bundles in sorted order, their sizes as trees, and the prefix that each shares with the one before.
    """
    order = lexicographic_order(examples)
    bundles, sizes, shared = [[order[0]]], [len(examples[order[0]].tokens)], [0]
    for previous, index in itertools.pairwise(order):
        common = common_prefix(examples[previous], examples[index]) if share else 0
        size = len(examples[index].tokens)
        if size - common <= BUNDLED_TOKENS and sizes[-1] + size - common <= length:
            bundles[-1].append(index)
            sizes[-1], shared[-1] = sizes[-1] + size - common, min(shared[-1], common)
        else:
            bundles.append([index])
            sizes.append(size)
            shared.append(common)
    return bundles, np.array(sizes), np.array(shared[1:], int)


def _next_member(costs: np.ndarray, shared: np.ndarray, room: int, length: int) -> int:
    ranked = np.sort(costs)
    remainder = room - costs
    partner = np.searchsorted(ranked, remainder, side="right") - 1
    waste = remainder - np.where(partner >= 0, ranked[partner], 0)
    closing = remainder < 2 * ranked[0]
    return int(np.lexsort((costs, shared - np.where(closing & (room < length), waste, 0)))[-1])


def common_prefix(first: Example, second: Example) -> int:
    size = min(len(first.tokens), len(second.tokens))
    differing = np.flatnonzero(first.tokens[:size] != second.tokens[:size])
    return int(differing[0]) if differing.size else size


def _lay_out_row(examples: list[Example], row: Rows, share: bool) -> tuple[list[np.ndarray], list[int]]:
    """Writes sorted examples into one row, and returns each one's prediction entries and last slot."""
    parents, weights = np.zeros_like(row.sources), np.zeros_like(row.weights)
    path, used, supervised_slots, ends = np.zeros(0, int), 0, [], []
    for index, example in enumerate(examples):
        shared = common_prefix(examples[index - 1], example) if index and share else 0
        new = np.arange(used, used + len(example.tokens) - shared)
        path, used = np.concatenate([path[:shared], new]), used + len(new)
        row.tokens[path], row.positions[path], row.subtree_end[path] = example.tokens, np.arange(len(path)), used
        parents[path[1:]] = path[:-1]
        weights[path] += example.supervised
        supervised_slots.append(path[example.supervised])
        ends.append(path[-1])
    slots = np.flatnonzero(weights)
    listed = slice(len(slots))
    row.sources[listed], row.targets[listed], row.weights[listed] = parents[slots], row.tokens[slots], weights[slots]
    return [np.searchsorted(slots, own) for own in supervised_slots], ends
