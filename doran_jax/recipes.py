"""The settings of the DoRAN paper's appendix B.1, which the files in configs/ choose from."""

from doran_jax.config import AdapterConfig, Config, DataConfig, EvalConfig, OptimConfig


def commonsense(model: str, workdir: str, hidden: int, targets: tuple[str, ...] = ("q", "v")) -> Config:
    """Tables 3 and 5. The loss on the prompt, clipping and the lack of weight decay follow LLM-Adapters."""
    return Config(
        model=model,
        workdir=workdir,
        batch_size=32,
        epochs=3,
        adapter=AdapterConfig(method="doran", rank=32, alpha=64, dropout=0.05, targets=targets, hidden=hidden),
        data=DataConfig(train="builtin:commonsense", max_length=512, train_on_prompt=True),
        optim=OptimConfig(learning_rate=1e-4, schedule="linear", warmup_steps=100),
        eval=EvalConfig(protocols=("published", "likelihood")),
    )
