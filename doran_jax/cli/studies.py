"""The commands that compare runs."""

import dataclasses
from dataclasses import dataclass

import tyro

from doran_jax.cli.flags import override, parse, read_config
from doran_jax.errors import require
from doran_jax.studies import Sweep
from doran_jax.studies.settings import Simulation


@dataclass(frozen=True)
class RunSweep:
    """Tune on validation data, then test. The same command again resumes. Flags of `doran train` change the base."""

    config: str
    """This Python file's get_config() returns the Sweep."""
    tasks: tuple[str, ...] | None = None
    """Train on each of these sources, in place of the file's."""
    seeds: tuple[int, ...] | None = None
    """The test runs take these seeds, in place of the file's."""
    only: tuple[str, ...] = ()
    """Run just these variants for now."""
    workers: int = 1
    """Start this many copies of the command on one folder, each with its own --worker."""
    worker: int = 0
    """This copy of the command has this number, counted from 0."""


def sweep(flags: list[str]) -> None:
    options, rest = tyro.cli(RunSweep, prog="doran sweep", args=flags, return_unknown_args=True)
    stored = read_config(options.config, Sweep)
    base = override(stored.base, "sweep", rest)
    given = {flag.partition("=")[0].replace("-", "_").replace(".no_", ".")[2:] for flag in rest if flag[:2] == "--"}
    clashing = ", ".join(sorted(given & {*stored.varied, "seed", "data.validate"}))
    require(not clashing, f"{options.config} sets {clashing} for each run, so a flag cannot. Edit the file.")
    tasks = options.tasks or (() if "data.train" in given else stored.tasks)
    seeds = stored.seeds if options.seeds is None else options.seeds
    from doran_jax.studies.sweep import run_sweep

    run_sweep(
        dataclasses.replace(stored, base=base, tasks=tasks, seeds=seeds), options.worker, options.workers, options.only
    )


@dataclass(frozen=True)
class Report:
    """Write DIR/report/index.md, with PNG plots and each table as CSV and LaTeX."""

    folder: tyro.conf.Positional[str]
    """Report on this run or sweep, finished or not."""


def report(flags: list[str]) -> None:
    options = parse(Report, "report", flags)
    from doran_jax.studies import report

    print(f"Wrote {report.report(options.folder)}.")


def simulate(flags: list[str]) -> None:
    settings = parse(Simulation, "simulate", flags)
    from doran_jax.studies import simulation_report

    print(f"Wrote {simulation_report.write_report(settings)}.")
