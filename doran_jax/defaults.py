"""The defaults that follow from the model and the amount of data. docs/configuration.md says how they were fitted."""

import dataclasses

from doran_jax.config import LARGEST_DEFAULT_BATCH, PROJECTIONS, Config

PUBLISHED_RATE, PUBLISHED_WIDTH = 2e-4, 4096
"""What is usual for adapters on 7B models."""


def for_text(config: Config, width: int, heads: int, on_pairs: bool) -> Config:
    method = config.adapter.method
    rank = {"vera": 256, "prefix": 28, "parallel": min(width // 16, 256)}.get(method, 8)
    by_width = _one_digit(min(PUBLISHED_RATE * (PUBLISHED_WIDTH / width) ** 1.5, 4e-3))
    rate = {"vera": 4e-3, "prefix": 1e-2, "full": 2e-5}.get(method, by_width)
    if on_pairs:
        config = config.with_defaults(epochs=1, batch_size=LARGEST_DEFAULT_BATCH)
        rate /= 10
    return _filled(config, rank, 2, PROJECTIONS, heads, rate, "linear")


def for_images(config: Config, heads: int, image_size: int, projections: tuple[str, ...]) -> Config:
    method = config.adapter.method
    rate = {"vera": 1e-2, "prefix": 1e-2, "full": 1e-4}.get(method, 3e-3)
    config = dataclasses.replace(config, data=config.data.with_defaults(image_size=image_size))
    return _filled(config, 256 if method == "vera" else 8, 1, projections, heads, rate, "cosine")


def for_examples(config: Config, count: int, is_text: bool) -> Config:
    """Little data gets small batches and more epochs, and so enough steps to learn in."""
    count = round(count / config.data.fraction)  # A fraction trains for as long as the whole would.
    seen, least, most = (10_000, 1, 3) if is_text else (4000, 3, 10)
    batch_size = 8 if count < 500 else 16 if count < 2000 else LARGEST_DEFAULT_BATCH
    return config.with_defaults(epochs=min(max(round(seen / count), least), most), batch_size=batch_size)


def of_format_1(config: Config, is_text: bool) -> Config:
    """Its runs and sweeps do not record which settings were defaults."""
    method = config.adapter.method
    adapter = config.adapter.with_defaults(targets=("q", "v"))
    if is_text:
        adapter = adapter.with_defaults(rank=None if method in ("vera", "prefix", "parallel") else 32, dropout=0.05)
    rate = None if method in ("vera", "prefix", "full") else 3e-4 if is_text else 5e-3
    config = config.with_defaults(batch_size=32, epochs=3 if is_text else 20)
    return config.with_given(adapter=adapter, optim=config.optim.with_defaults(learning_rate=rate))


def _filled(
    config: Config, rank: int, scale: int, targets: tuple[str, ...], heads: int, rate: float, schedule: str
) -> Config:
    targets = ("q", "v") if config.adapter.method == "vera" else targets
    adapter = config.adapter.with_defaults(rank=rank, targets=targets, dropout=0.0, heads=heads)
    return config.with_given(
        adapter=adapter.with_defaults(alpha=scale * adapter.r),
        optim=config.optim.with_defaults(learning_rate=rate, schedule=schedule),
    )


def _one_digit(value: float) -> float:
    return float(f"{value:.0e}")
