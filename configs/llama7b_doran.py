"""DoRAN on LLaMA-7B's query and value projections: the paper's Table 3."""

from doran_jax import Config, recipes


def get_config() -> Config:
    return recipes.commonsense("huggyllama/llama-7b", "runs/llama7b_doran", hidden=32)
