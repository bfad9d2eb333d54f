"""DoRAN on LLaMA-13B's query and value projections: the paper's Table 3."""

from doran_jax import Config, recipes


def get_config() -> Config:
    return recipes.commonsense("huggyllama/llama-13b", "runs/llama13b_doran", hidden=40)
