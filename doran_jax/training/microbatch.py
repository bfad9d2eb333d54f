"""Chooses the micro-batch's shape, and whether to rematerialise: the fastest that fits."""

import math
from dataclasses import dataclass

from doran_jax.config import ComputeConfig
from doran_jax.ops import backend
from doran_jax.training.memory import MemoryModel

REMAT_COST = 1.5
HALVES_COST = 1.02
"""Stands for the longer compilation."""


@dataclass(frozen=True)
class MicroBatch:
    rows: int
    """On each device."""
    length: int
    remat: bool
    shards: int
    """Devices that take different rows."""
    halves: bool = False
    """A step may end on a micro-batch of half the rows, which wastes less and compiles the model twice."""
    attention: str = "portable"

    @property
    def total_rows(self) -> int:
        return self.rows * self.shards

    @property
    def row_multiple(self) -> int:
        """What a step's rows are rounded up to."""
        return self.total_rows // 2 if self.halves else self.total_rows


def choose(row_counts: dict[int, list[int]], memory: MemoryModel, budget: float, config: ComputeConfig) -> MicroBatch:
    """`row_counts` gives, for each row length, the rows that some sample steps need.

    If nothing fits in `budget` bytes, the result is the smallest option instead.
    """
    shards = memory.shards
    overhead = backend.current().micro_batch_overhead
    token_limit = backend.current().micro_batch_tokens
    options = [
        MicroBatch(rows, length, remat, shards, halves, config.attention or "portable")
        for length, counts in row_counts.items()
        for rows in ([config.rows] if config.rows else range(1, math.ceil(max(counts) / shards) + 1))
        for remat in ([False, True] if config.remat is None else [config.remat])
        for halves in ([False] if rows % 2 else [False, True])
        if config.rows or rows == 1 or rows * length <= token_limit
    ]

    def time(option: MicroBatch) -> float:
        counts, multiple = row_counts[option.length], option.row_multiple
        passes = sum(math.ceil(count / option.total_rows) for count in counts)
        tokens = sum(math.ceil(count / multiple) for count in counts) * multiple * option.length / shards
        attention = option.length / (4 * memory.arch.width)
        return (tokens * (1 + attention) + passes * overhead) * REMAT_COST**option.remat * HALVES_COST**option.halves

    fitting = [option for option in options if peak_bytes(option, memory) <= budget]
    return min(fitting, key=time) if fitting else min(options, key=lambda option: peak_bytes(option, memory))


def peak_bytes(option: MicroBatch, memory: MemoryModel) -> int:
    return sum(memory.estimate(option.rows, option.length, option.remat, option.attention).values())
