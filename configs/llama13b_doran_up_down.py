"""DoRAN on LLaMA-13B's query, value, up and down projections: the paper's Table 5."""

from doran_jax import Config, recipes


def get_config() -> Config:
    targets = ("q", "v", "up", "down")
    return recipes.commonsense("huggyllama/llama-13b", "runs/llama13b_doran_up_down", hidden=40, targets=targets)
