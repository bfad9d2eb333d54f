"""The settings of `doran simulate`."""

from dataclasses import dataclass

from doran_jax.errors import require
from doran_jax.section import NonNegative, Positive, Section


@dataclass(frozen=True)
class Simulation(Section):
    """Fit the mixtures of experts of the paper's section 4 to growing samples, and measure how fast errors fall."""

    workdir: str = "runs/simulation"
    """Write to this folder, which must be new or empty."""
    sizes: tuple[int, ...] = (200, 500, 1250, 3200, 8000, 20000)
    """Fit samples of these sizes."""
    repeats: Positive[int] = 20
    """Draw this many fresh samples of each size."""
    dimension: Positive[int] = 3
    """The inputs have this many dimensions."""
    rank: Positive[int] = 1
    """Each expert's update has this rank."""
    experts: Positive[int] = 2
    """The true model has this many experts."""
    extra_experts: NonNegative[int] = 1
    """The fitted model has this many more."""
    noise: Positive[float] = 0.05
    """The targets have noise of this deviation."""
    tau: NonNegative[float] = 1.0
    """The shared model has this tau."""
    seed: NonNegative[int] = 0
    """This decides the true experts, and the samples."""

    def check(self) -> None:
        require(len(set(self.sizes)) > 1 and min(self.sizes) > 0, "--sizes takes two or more sizes above 0.")
        require(self.repeats > 1, "--repeats must be at least 2.")
