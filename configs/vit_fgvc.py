"""DoRAN on one FGVC dataset: the paper's Table 2. Choose it with --data.train fgvc:NAME, or give its folder."""

from doran_jax import Config, recipes


def get_config() -> Config:
    return recipes.image_classification("fgvc:cub", "runs/vit_fgvc", augment=True)
