"""Weight-decomposed adapters for JAX: `W = m (W0 + BA) / (||W0 + BA|| + tau)`."""

from etils import epy

from doran_jax.config import AdapterConfig, Config
from doran_jax.errors import UserError

with epy.lazy_api_imports(globals()):  # So that the command line starts without JAX.
    from doran_jax.adapters.masking import count_trainable, decay_mask, freeze, labels
    from doran_jax.adapters.transform import attach, init, merge
    from doran_jax.hub.pretrained import load_model
    from doran_jax.runs.loading import load_run
    from doran_jax.runs.train import train
    from doran_jax.training.checkpoints import Checkpoints
    from doran_jax.training.fit import fit
    from doran_jax.training.hooks import Validation
    from doran_jax.training.metrics import Metrics

__all__ = [
    "AdapterConfig",
    "Checkpoints",
    "Config",
    "Metrics",
    "UserError",
    "Validation",
    "attach",
    "count_trainable",
    "decay_mask",
    "fit",
    "freeze",
    "init",
    "labels",
    "load_model",
    "load_run",
    "merge",
    "train",
]
