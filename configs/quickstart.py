"""Teaches SmolLM2-135M to turn a booking request into JSON, in a few minutes on a laptop."""

from doran_jax.config import AdapterConfig, Config, DataConfig, EvalConfig, OptimConfig


def get_config() -> Config:
    return Config(
        model="HuggingFaceTB/SmolLM2-135M",
        workdir="runs/quickstart",
        batch_size=12,
        steps=60,
        adapter=AdapterConfig(method="doran", rank=16, dropout=0.05, targets=("q", "v")),
        data=DataConfig(train="builtin:bookings"),
        optim=OptimConfig(learning_rate=2e-3),
        eval=EvalConfig(before=True),
    )
