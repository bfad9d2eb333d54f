"""The commands that lead up to a trained run."""

import json
from dataclasses import dataclass

import tyro

from doran_jax.cli.flags import parse, parse_config


def train(flags: list[str]) -> None:
    config = parse_config("train", flags)
    from doran_jax.runs import train

    train.train(config)


def plan(flags: list[str]) -> None:
    config = parse_config("plan [--json]", [flag for flag in flags if flag != "--json"])
    from doran_jax.runs import plan

    figures = plan.plan(config)
    print(json.dumps(figures, indent=2) if "--json" in flags else plan.describe(figures))


@dataclass(frozen=True)
class Prepare:
    """Download and convert image datasets into $TFDS_DATA_DIR. Most need the `prepare` extra, which has TensorFlow."""

    sources: tyro.conf.Positional[tuple[str, ...]]
    """tfds:NAME, vtab:TASK or fgvc:SET."""


def prepare(flags: list[str]) -> None:
    options = parse(Prepare, "prepare", flags)
    from doran_jax.data.images import tfds

    for source in options.sources:
        tfds.prepare(source)
        print(f"{source} is ready.")
