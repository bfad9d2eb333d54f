"""The settings of a KAN and of its training. This module imports no array library."""

from dataclasses import dataclass
from typing import Literal

from doran_jax.errors import require
from doran_jax.section import NonNegative, Positive, Section

Basis = Literal["chebyshev", "legendre", "bspline", "radial"]
Transformation = Literal["tanh", "sigmoid", "none"]


@dataclass(frozen=True)
class Architecture(Section):
    """The network of the paper's equation 2."""

    width: Positive[int] | None = None
    """The network has this many hidden units, the paper's m. Default: lm chooses, and gd and sgd take 1024."""
    size: int = 6
    """Each edge has this many basis functions, the paper's n_d."""
    basis: Basis = "chebyshev"
    """The basis functions are of this kind."""
    transformation: Transformation = "tanh"
    """This function is applied between the two layers."""

    def check(self) -> None:
        least = 4 if self.basis == "bspline" else 2
        require(least <= self.size <= 64, f"--size must be from {least} to 64 for {self.basis}, not {self.size}.")


@dataclass(frozen=True)
class Training(Section):
    """How a KAN is trained."""

    optimizer: Literal["lm", "gd", "sgd"] = "lm"
    """Train with Levenberg-Marquardt, for accuracy, or with the paper's gd or sgd from its N(0, 1) start."""
    steps: Positive[int] | None = None
    """Take at most this many steps. Default: for lm, 200 a network in fit and 1500 in all in solve; else 1000."""
    step_size: Positive[float] | None = None
    """gd and sgd take steps of this size. Default: 1 / (2 sigma_max), times the batch's share for sgd."""
    batch_share: Positive[float] = 0.5
    """Each of sgd's batches has this share of the points."""
    seed: NonNegative[int] = 0
    """This decides the network's start, and sgd's batches."""

    def check(self) -> None:
        require(self.batch_share <= 1, f"--batch-share must be at most 1, not {self.batch_share}.")
        require(self.optimizer != "lm" or not self.step_size, "--step-size is for --optimizer gd or sgd.")
