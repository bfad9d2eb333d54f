"""What hooks see of a run, and two small ones: validation and profiling.

A hook is a function of `Progress`, called after each step. It may also have a context manager `running(progress)`,
which is entered before the first step and left after the last.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from doran_jax.adapters.stacking import unstack
from doran_jax.adapters.transform import attach
from doran_jax.config import AdapterConfig
from doran_jax.errors import DivergedError
from doran_jax.ops import allocator
from doran_jax.training.step import State
from doran_jax.trees import Tree

VALIDATIONS = 10


@dataclass
class Progress:
    """A run as it stands. The next step reuses the arrays of `adapter` and `optimizer`, so copy any that you keep."""

    base: Tree
    config: AdapterConfig
    state: State
    """As the step holds it, which may be stacked. Hooks use `adapter` and `optimizer`."""
    steps: int
    step: int = 0
    """How many have been taken."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Of the last step. What a hook adds, the hooks after it see."""
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON values that are saved and restored with each checkpoint."""
    stop: bool = False
    """Set it to end the run after this step."""
    before_save: list[Callable[[], None]] = field(default_factory=list)

    @property
    def adapter(self) -> Tree:
        return unstack(self.state.adapter)

    @adapter.setter
    def adapter(self, adapter: Tree) -> None:
        self.state = self.state._replace(adapter=adapter)

    @property
    def optimizer(self) -> Any:
        return unstack(self.state.optimizer)

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self.state = self.state._replace(optimizer=optimizer)

    @property
    def params(self) -> Tree:
        return attach(self.base, self.adapter, self.config)

    @property
    def is_last(self) -> bool:
        return self.stop or self.step == self.steps


Hook = Callable[[Progress], Any]


def validation_interval(steps: int, every: int | None) -> int:
    return every or math.ceil(steps / VALIDATIONS)


def validation_size(steps: int, every: int | None, batch_size: int) -> int:
    """Scoring costs under half of what training does, so a twelfth of the examples between validations costs 4%."""
    return min(max(validation_interval(steps, every) * batch_size // 12, 32), 1024)


@dataclass
class Validation:
    """Adds `measure(params)`, which has an `eval_loss`, to the metrics, and notes the step with the lowest."""

    measure: Callable[[Tree], Mapping[str, Any]]
    every: int | None = None
    """Default: ten times a run."""
    patience: int | None = None
    """Stop after this many validations in a row without a new lowest loss."""
    data: Any = None
    """A JSON value that stands for what is measured. A resumed run forgets losses that were measured on other data."""

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        if "validation" not in progress.notes or progress.notes["validation"]["data"] != self.data:
            progress.notes["validation"] = {"data": self.data, "losses": []}
            progress.notes.pop("best_step", None)
        self._check_patience(progress)
        yield

    def __call__(self, progress: Progress) -> None:
        if progress.step % validation_interval(progress.steps, self.every) and progress.step < progress.steps:
            return
        allocator.release_pages()  # Measuring, and compiling it, can use the room that the step's scratch memory had.
        progress.metrics |= {name: float(value) for name, value in self.measure(progress.params).items()}
        if not math.isfinite(progress.metrics["eval_loss"]):
            raise DivergedError(f"The validation loss after step {progress.step} is not finite: the weights diverged.")
        losses = progress.notes["validation"]["losses"]
        losses.append([progress.step, progress.metrics["eval_loss"]])
        progress.notes["best_step"] = min(losses, key=lambda pair: pair[1])[0]
        self._check_patience(progress)

    def _check_patience(self, progress: Progress) -> None:
        since_best = sum(step > progress.notes["best_step"] for step, _ in progress.notes["validation"]["losses"])
        exhausted = self.patience is not None and since_best >= self.patience
        progress.notes["stopped_early"] = exhausted and progress.step < progress.steps
        progress.stop |= exhausted


class Profile:
    """Traces three steps, after the first two, into a TensorBoard folder."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.fspath(folder)
        self.tracing = contextlib.ExitStack()

    def running(self, progress: Progress) -> contextlib.ExitStack:
        self.first_step = progress.step
        return self.tracing

    def __call__(self, progress: Progress) -> None:
        if progress.step == self.first_step + 2:
            self.tracing.enter_context(jax.profiler.trace(self.folder))
        if progress.step == self.first_step + 5:
            self.tracing.close()
