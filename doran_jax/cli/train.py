"""The commands that take a whole config."""

import json

from doran_jax.cli.flags import parse_config


def train(flags: list[str]) -> None:
    config = parse_config("train", flags)
    from doran_jax.training import train

    train.train(config)


def plan(flags: list[str]) -> None:
    config = parse_config("plan [--json]", [flag for flag in flags if flag != "--json"])
    from doran_jax.training import plan

    figures = plan.plan(config)
    print(json.dumps(figures, indent=2) if "--json" in flags else plan.describe(figures))
