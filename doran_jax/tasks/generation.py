"""Batched text generation."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from doran_jax.data.text.example import Example
from doran_jax.data.text.packing import deal_into_rows, lay_out, tree_size
from doran_jax.errors import require
from doran_jax.mesh import ROW_AXES, axis_size, put_rows
from doran_jax.models.decode import PROMPT_MULTIPLE, decode, decoding_bytes
from doran_jax.models.llama import Llama
from doran_jax.models.sampling import NOTHING, Decoding
from doran_jax.ops import backend
from doran_jax.tasks.resumable import UNSAVED, Resumable
from doran_jax.trees import Tree

ROW_SLOTS = 640
"""Prompts share a cache row only up to about this length, since each pays for attending over all of it."""
LEAST_BUDGET_CLASS = 64
"""Budgets up to this many tokens share a compiled program."""


class Request(NamedTuple):
    number: int
    prompt: np.ndarray
    budget: int


class Answer(str):
    cut: bool
    """Whether it reached its token limit before it ended."""


@dataclass(frozen=True)
class Generator:
    model: Llama
    params: Tree
    tokenizer: Any
    stops: Sequence[int]
    batch_size: int
    capacity: float = math.inf
    """Bytes that one device has."""
    resumable: Resumable = UNSAVED

    def tokens(
        self, prompts: Sequence[Any], decoding: Decoding, seed: int = 0, budgets: Sequence[int] | None = None
    ) -> list[list[int]]:
        """Each prompt's continuation, with its stop token. It does not depend on which prompts share a batch.

        Without beams, `budgets` may give each prompt its own limit in place of `decoding.max_new_tokens`.
        """
        budgets = budgets or [decoding.max_new_tokens] * len(prompts)
        requests = [Request(index, np.asarray(prompts[index]), budget) for index, budget in enumerate(budgets)]
        rooms = self._rooms_before_switch(requests, decoding)
        found = self._continue([r._replace(budget=rooms.get(r.number, r.budget)) for r in requests], decoding, seed)
        rest = [
            Request(number, np.append(prompts[number], found[number]), budgets[number] - room)
            for number, room in rooms.items()
            if found[number][-1] not in self.stops
        ]
        later = self._continue(rest, decoding, seed + 1) if rest else {}
        return [found[number] + later.get(number, []) for number in range(len(prompts))]

    def _rooms_before_switch(self, requests: list[Request], decoding: Decoding) -> dict[int, int]:
        """For each answer that may pass LongRoPE's switch, its tokens until then. It is then read again as a prompt."""
        switch = self.model.arch.rope.switch_length
        crossing = [request for request in requests if 0 <= switch - len(request.prompt) < request.budget - 1]
        require(decoding.beams == 1 or not crossing, f"Beam search cannot pass {switch} tokens, where RoPE switches.")
        return {request.number: int(switch) + 1 - len(request.prompt) for request in crossing}

    def _continue(self, requests: list[Request], decoding: Decoding, seed: int) -> dict[int, list[int]]:
        continuations: dict[int, list[int]] = {}
        batches = list(self._batches(requests, decoding))
        for batch, size, limits in tqdm(batches, desc="Generating", leave=False, disable=None):
            inputs = [repr(limits), seed, *itertools.chain(*batch)]
            decoded = self.resumable.once(inputs, functools.partial(self._decode, batch, size, limits, seed))
            continuations |= {r.number: row[row != NOTHING].tolist() for r, row in zip(batch, decoded, strict=True)}
        return continuations

    def texts(
        self, prompts: Sequence[Any], decoding: Decoding, seed: int = 0, budgets: Sequence[int] | None = None
    ) -> list[Answer]:
        return [self.text(tokens) for tokens in self.tokens(prompts, decoding, seed, budgets)]

    def text(self, tokens: Sequence[int]) -> Answer:
        answer = Answer(self.tokenizer.decode([token for token in tokens if token not in self.stops]))
        answer.cut = tokens[-1] not in self.stops
        return answer

    def _batches(self, requests: list[Request], decoding: Decoding) -> Iterator[tuple[list[Request], int, Decoding]]:
        """Each batch, the size to compile it for, and its limits. A long answer enlarges no short one's cache."""

        def budget_class(request: Request) -> int:
            return (max(request.budget, LEAST_BUDGET_CLASS) - 1).bit_length()

        ordered = sorted(requests, key=lambda request: (budget_class(request), -len(request.prompt)))
        for _, group in itertools.groupby(ordered, budget_class):
            waiting = list(group)
            limits = dataclasses.replace(decoding, max_new_tokens=max(request.budget for request in waiting))
            even_size = math.ceil(len(waiting) / math.ceil(len(waiting) / self.batch_size))
            while waiting:
                free = self.capacity - self._weight_bytes - backend.current().runtime_bytes
                on_each = prompts_that_fit(self.model, len(waiting[0].prompt), limits, free, self.batch_size)
                size = min(even_size, on_each * axis_size(*ROW_AXES))
                yield waiting[:size], size, limits
                waiting = waiting[size:]

    @functools.cached_property
    def _weight_bytes(self) -> int:
        return sum(jnp.asarray(leaf).addressable_data(0).nbytes for leaf in jax.tree.leaves(self.params))

    def _decode(self, batch: list[Request], size: int, decoding: Decoding, seed: int) -> np.ndarray:
        """`[prompts, steps]`. Shapes follow `size`, so that a short last batch need not compile."""
        examples = [Example(request.prompt, np.zeros(len(request.prompt), bool)) for request in batch]
        numbers, budgets = np.array([(request.number, request.budget) for request in batch], np.int32).T
        shards = axis_size(*ROW_AXES)
        slots = np.mean([len(request.prompt) for request in batch]) + decoding.max_new_tokens * decoding.beams
        places = next((n for n in (4, 2) if n * slots <= ROW_SLOTS and n * shards <= size), 1)
        if not self.model.arch.shares_prefixes(max(len(request.prompt) for request in batch)):
            places = 1
        groups = deal_into_rows(examples, math.ceil(size / (places * shards)) * shards)
        longest = max(tree_size([examples[index] for index in group]) for group in groups)
        packed, last_slots = lay_out(examples, groups, _padded_length(longest))
        members = np.array([group + [-1] * (places - len(group)) for group in groups])
        ends = np.where(members < 0, -1, last_slots[members])
        seeds = np.stack(np.broadcast_arrays(seed % 2**32, numbers[members]), axis=-1).astype(np.uint32)
        inputs = put_rows((packed.rows[:3], ends, seeds, budgets[members]))
        decoded = np.asarray(decode(self.model, decoding, self.params, *inputs, np.array(self.stops, np.int32)))
        return decoded[np.argsort(members, axis=None)[-len(batch) :]]


def prompt_bytes(model: Llama, length: int, decoding: Decoding) -> int:
    return decoding_bytes(model, _padded_length(length), decoding)


def prompts_that_fit(model: Llama, length: int, decoding: Decoding, free: float, wanted: int) -> int:
    """On one device. It is at least one, and a power of two, which keeps the compiled shapes few."""
    room = min(free / prompt_bytes(model, length, decoding), 2 * wanted)
    return 2 ** int(math.log2(max(room, 1)))


def _padded_length(length: int) -> int:
    """Steps grow with the length, so that long prompts do not each compile a shape of their own."""
    step = max(PROMPT_MULTIPLE, 2 ** (length.bit_length() - 2))
    return -(-length // step) * step
