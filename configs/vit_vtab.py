"""DoRAN on one VTAB-1K task: the paper's Tables 1 and 4. Choose the task with --data.train vtab:NAME."""

from doran_jax import Config, recipes


def get_config() -> Config:
    return recipes.image_classification("vtab:eurosat", "runs/vit_vtab", augment=False)
