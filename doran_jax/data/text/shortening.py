"""Chooses the tokens that an overlong prompt loses: the middle of the user's texts, and none of the template's."""

import bisect
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from doran_jax.data.text.records import Record
from doran_jax.data.text.tokens import Tokens

MARKER = "\ufdd1"


def user_spans(record: Record, render: Callable[[Record], str], tokens: Tokens) -> list[np.ndarray]:
    """For each of a record's texts, its tokens' indices, counted back from the prompt's end (so they are negative)."""
    prompt = render(record)
    starts, ends = np.array(tokens.encode(prompt).offsets).T
    spans = []
    for marked in _with_each_text_marked(record):
        before, found, after = render(marked).partition(MARKER)
        if found and prompt.startswith(before) and prompt.endswith(after):
            spans.append(np.flatnonzero((starts >= len(before)) & (ends <= len(prompt) - len(after))) - len(starts))
    return spans


def dropped_tokens(spans: list[np.ndarray], prompt_length: int, excess: int) -> np.ndarray | None:
    """The prompt's middle, if that is inside one text. Otherwise the longest texts are cut to one length, if any."""
    spans = [span + prompt_length for span in spans]
    middle = np.arange(excess) + (prompt_length - excess) // 2
    if any(len(span) > excess and np.isin(middle, span).all() for span in spans):
        return middle
    sizes = np.array([len(span) for span in spans], int)
    cap = bisect.bisect(range(sizes.max(initial=0)), -excess, key=lambda cap: -np.maximum(sizes - cap, 0).sum()) - 1
    if cap < 1:
        return None
    cuts = np.maximum(sizes - cap, 0)
    cuts[np.flatnonzero(cuts)[: cuts.sum() - excess]] -= 1
    return np.concatenate([span[(len(span) - cut) // 2 :][:cut] for span, cut in zip(spans, cuts, strict=True)])


def _with_each_text_marked(record: Record) -> Iterator[Record]:
    for index, message in enumerate(record.history):
        marked = (*record.history[:index], message | {"content": MARKER}, *record.history[index + 1 :])
        yield dataclasses.replace(record, history=marked)
    if not record.history:
        yield dataclasses.replace(record, prompt=MARKER)
        if record.input:
            yield dataclasses.replace(record, input=MARKER)
