"""The commands that lead up to a trained run."""

import argparse
import json
from dataclasses import dataclass

import tyro

from doran_jax.cli.flags import parse, parse_config
from doran_jax.errors import require

TUNE = """Find the learning rate with three to eight short runs on validation data, and then train at it.

It takes the flags of `doran train`, and starts from --optim.learning-rate. The same command again resumes."""
PLAN = """Show what `doran train` would do with the same flags, and whether that fits, without loading weights.

--device NAME plans for a kind of card that is not here, such as h100, and --devices N for that many.
--json prints the figures as JSON."""


def train(flags: list[str]) -> None:
    config = parse_config("train", flags)
    from doran_jax.runs import train

    train.train(config)


def tune(flags: list[str]) -> None:
    config = parse_config("tune", flags, TUNE)
    from doran_jax.studies import tuning

    tuning.tune(config)


def plan(flags: list[str]) -> None:
    parser = argparse.ArgumentParser("doran plan", add_help=False, allow_abbrev=False)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--device", type=str.lower)
    parser.add_argument("--devices", type=int)
    options, flags = parser.parse_known_args(flags)
    require(options.devices is None or options.devices > 0, "--devices must be above 0.")
    config = parse_config("plan [--json] [--device NAME] [--devices N]", flags, PLAN)
    from doran_jax.runs import plan

    figures = plan.plan(config, options.device, options.devices)
    print(json.dumps(figures, indent=2) if options.json else plan.describe(figures))


@dataclass(frozen=True)
class Prepare:
    """Download and convert image datasets into $TFDS_DATA_DIR. Most need the `prepare` extra, which has TensorFlow."""

    sources: tyro.conf.Positional[tuple[str, ...]]
    """Prepare these datasets, each named as tfds:NAME, vtab:TASK or fgvc:SET."""


def prepare(flags: list[str]) -> None:
    options = parse(Prepare, "prepare", flags)
    from doran_jax.data.images import tfds

    for source in options.sources:
        tfds.prepare(source)
        print(f"{source} is ready.")
