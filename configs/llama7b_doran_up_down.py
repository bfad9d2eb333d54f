"""DoRAN on LLaMA-7B's query, value, up and down projections: the paper's Table 5."""

from doran_jax import Config, recipes


def get_config() -> Config:
    targets = ("q", "v", "up", "down")
    return recipes.commonsense("huggyllama/llama-7b", "runs/llama7b_doran_up_down", hidden=32, targets=targets)
