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


def image_classification(source: str, workdir: str, augment: bool) -> Config:
    """Tables 1, 2 and 4. The paper tunes the learning rate and weight decay for each task; these are on its grid."""
    return Config(
        model="google/vit-base-patch16-224-in21k",
        workdir=workdir,
        batch_size=64,
        epochs=100,
        adapter=AdapterConfig(method="doran", hidden=16),
        data=DataConfig(train=source, augment=augment),
        optim=OptimConfig(learning_rate=5e-3, weight_decay=1e-4, schedule="cosine", warmup_steps=100),
    )
