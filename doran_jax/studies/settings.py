"""The settings of `doran simulate`."""

from dataclasses import dataclass

from doran_jax.errors import require
from doran_jax.section import NonNegative, Positive, Section


@dataclass(frozen=True)
class Simulation(Section):
    """Fit the mixtures of experts of the paper's section 4 to growing samples, and measure how fast errors fall."""

    workdir: str = "runs/simulation"
    """A new or empty folder."""
    sizes: tuple[int, ...] = (200, 500, 1250, 3200, 8000, 20000)
    repeats: Positive[int] = 20
    """Fresh samples at each size."""
    dimension: Positive[int] = 3
    rank: Positive[int] = 1
    experts: Positive[int] = 2
    extra_experts: NonNegative[int] = 1
    """Fitted beyond the true number."""
    noise: Positive[float] = 0.05
    tau: NonNegative[float] = 1.0
    """Of the shared model."""
    seed: NonNegative[int] = 0
    """Draws the true experts, and the samples."""

    def check(self) -> None:
        require(len(set(self.sizes)) > 1 and min(self.sizes) > 0, "--sizes takes two or more sizes above 0.")
        require(self.repeats > 1, "--repeats must be at least 2.")
