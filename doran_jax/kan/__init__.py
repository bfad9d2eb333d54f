"""Two-layer Kolmogorov-Arnold networks: regression, linear PDEs, and whether gradient descent will converge."""

from etils import epy

from doran_jax.kan.settings import Architecture, Training

with epy.lazy_api_imports(globals()):  # So that the command line starts without JAX.
    from doran_jax.kan.convergence import analyse
    from doran_jax.kan.fitting import fit
    from doran_jax.kan.model import Model
    from doran_jax.kan.network import KAN
    from doran_jax.kan.problems import PROBLEMS, Problem
    from doran_jax.kan.solving import ToleranceError, solve
    from doran_jax.kan.theorems import verify

__all__ = [
    "KAN",
    "PROBLEMS",
    "Architecture",
    "Model",
    "Problem",
    "ToleranceError",
    "Training",
    "analyse",
    "fit",
    "solve",
    "verify",
]
