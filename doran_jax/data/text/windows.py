"""Splits a conversation at turns, so that each reply is taught once, after as many earlier turns as fit."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from doran_jax.data.text.example import Example

Window = Callable[[int, int], Example]
"""Gives the steps from a first to a last, with only the last one's reply supervised."""


def fullest_windows(window: Window, taught: Sequence[bool], limit: int) -> Iterator[tuple[int, int, Example]]:
    """For each reply that is taught: its first step, its own, and their tokens. One step alone may be too long."""
    start = 0
    for step in itertools.compress(itertools.count(), taught):
        while len((example := window(start, step)).tokens) > limit and start < step:
            start += 1
        yield start, step, example


def merged(examples: Iterable[Example]) -> Iterator[Example]:
    """An example that the next one's prompt begins with is taught as a part of that one."""
    previous = None
    for example in examples:
        prompt = example.tokens[: example.response_start]
        if previous and np.array_equal(previous.tokens, prompt[: len(previous.tokens)]):
            example.supervised[: len(previous.tokens)] = previous.supervised
        elif previous:
            yield previous
        previous = example
    if previous:
        yield previous


def cut_from(whole: Example, piece_lengths: list[int], first_prompt: Callable[[int], np.ndarray]) -> Window:
    """Where turns do not change as a conversation grows, only a window's first prompt has to be laid out again."""
    ends = [*itertools.accumulate(piece_lengths[:-1]), len(whole.tokens)]
    prompt_ends, reply_ends = ends[::2], ends[1::2]
    first_prompt = functools.cache(first_prompt)

    def window(start: int, step: int) -> Example:
        tokens = np.concatenate([first_prompt(start), whole.tokens[prompt_ends[start] : reply_ends[step]]])
        response_start = len(tokens) - (reply_ends[step] - prompt_ends[step])
        return Example(tokens, np.arange(len(tokens)) >= response_start, response_start)

    return window
