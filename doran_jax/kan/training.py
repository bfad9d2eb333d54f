"""What regression and PDEs share in training. Call it with float64 on."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from doran_jax.errors import DivergedError, require
from doran_jax.kan import convergence
from doran_jax.kan.descent import batches_of, descend
from doran_jax.kan.limit import standard_start
from doran_jax.kan.model import Model, Piece, Regression, Scaling, network_of
from doran_jax.kan.network import KAN, Params
from doran_jax.kan.residuals import Points
from doran_jax.kan.settings import Architecture, Training

DESCENT_STEPS = 1000
USUAL_PARAMETERS = 1200
MOST_PARAMETERS = 5000
MOST_JACOBIAN_ENTRIES = 3 * 10**8


@dataclass(frozen=True)
class Trained:
    model: Model
    losses: np.ndarray
    """Before and after each step, in the network's scaled units."""
    predicted_losses: np.ndarray | None = None
    """For gd and sgd, from the Gram matrix before training."""
    results: dict[str, Any] = field(default_factory=dict)
    held_out: tuple[np.ndarray, np.ndarray] | None = None
    """For a regression, the true values and the predicted ones."""


def narrow_network(architecture: Architecture, count: int, inputs: int, usual_width: int) -> KAN:
    """The network that Levenberg-Marquardt can afford on `count` points."""
    per_unit = (inputs + 1) * architecture.size
    affordable = min(USUAL_PARAMETERS, MOST_JACOBIAN_ENTRIES // count) // per_unit
    network = network_of(architecture, int(np.clip(affordable, 2, usual_width)))
    parameters = network.width * per_unit
    require(
        parameters <= MOST_PARAMETERS and parameters * count <= MOST_JACOBIAN_ENTRIES,
        f"{parameters:,} parameters on {count:,} points is past Levenberg-Marquardt's limits of {MOST_PARAMETERS:,} "
        f"parameters and {MOST_JACOBIAN_ENTRIES:,} for the product. Lower --width or --size, or use fewer points.",
    )
    return network


def gentle_start(network: KAN, inputs: int, seed: int) -> Params:
    """From N(0, 1), a network interpolates its points and is wild between them."""
    scales = {"a": 0.5 / (inputs * network.size) ** 0.5, "c": 0.1}
    return jax.tree.map(np.multiply, jax.device_get(standard_start(network, inputs, seed)), scales)


def by_descent(
    points: Points, groups: tuple[int, ...], scaling: Scaling, architecture: Architecture, training: Training
) -> Trained:
    """`groups` counts the points of each kind, which SGD samples apart."""
    network = network_of(architecture, convergence.WIDE)
    start, steps = standard_start(network, points.x.shape[1], training.seed), training.steps or DESCENT_STEPS
    before = convergence.Convergence.of(network, start, points)
    batches = batches_of(groups, training.batch_share) if training.optimizer == "sgd" else None
    step_size = training.step_size or before.step_size * (training.batch_share if batches else 1)
    params, losses = descend(network, start, points, step_size, steps, batches, jax.random.key(training.seed))
    losses = _finite(losses, f" The safe step size is {before.step_size:.3g}.")
    predicted = before.predicted_loss(steps, step_size)
    facts = {"step_size": step_size, "predicted_loss": float(predicted[-1]), "drift": before.drift(params)}
    results = outcome(losses) | before.summary() | facts
    model = Regression.of_piece(Piece(network, jax.device_get(params), scaling), ())
    return Trained(model, losses, predicted, results)


def outcome(losses: Any) -> dict[str, Any]:
    return {"steps": len(losses) - 1, "loss": float(losses[-1])}


def _finite(losses: Any, hint: str = "") -> np.ndarray:
    if not np.isfinite(np.asarray(losses)).all():
        raise DivergedError(f"The loss stopped being finite.{hint}")
    return np.asarray(losses)
