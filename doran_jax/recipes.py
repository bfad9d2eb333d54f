"""Settings that the files in configs/ choose from: the DoRAN paper's appendix B.1, and two small enough for a CPU."""

from doran_jax.config import AdapterConfig, Config, DataConfig, EvalConfig, OptimConfig


def commonsense(model: str, workdir: str, hidden: int, targets: tuple[str, ...] = ("q", "v")) -> Config:
    """Tables 3 and 5. The loss on the prompt, clipping and the lack of weight decay follow LLM-Adapters."""
    return Config(
        model=model,
        workdir=workdir,
        batch_size=32,
        epochs=3,
        adapter=AdapterConfig(method="doran", rank=32, alpha=64, dropout=0.05, targets=targets, hidden=hidden),
        data=DataConfig(train="builtin:commonsense", max_length=512, template="alpaca", train_on_prompt=True),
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
        adapter=AdapterConfig(method="doran", targets=("q", "v"), hidden=16),
        data=DataConfig(train=source, augment=augment),
        optim=OptimConfig(learning_rate=5e-3, weight_decay=1e-4, schedule="cosine", warmup_steps=100),
    )


def small_images(workdir: str) -> Config:
    """For comparisons on a CPU: ViT-B/16 at 64 px, for three epochs."""
    return Config(
        model="google/vit-base-patch16-224-in21k",
        workdir=workdir,
        batch_size=32,
        epochs=3,
        adapter=AdapterConfig(targets=("q", "v")),
        data=DataConfig(train="vtab:eurosat", image_size=64),
    )


def small_text(workdir: str) -> Config:
    """For comparisons on a CPU: too few of the quickstart's bookings for any method to be perfect."""
    return Config(
        model="HuggingFaceTB/SmolLM2-135M",
        workdir=workdir,
        batch_size=8,
        steps=15,
        adapter=AdapterConfig(rank=16, dropout=0.05, targets=("q", "v")),
        data=DataConfig(train="builtin:bookings"),
        eval=EvalConfig(exact_match=False, limit=100),
    )
