"""`doran sweep`: validates each cell's candidates, then tests the best."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

from doran_jax.config import Config
from doran_jax.errors import DivergedError, UserError, require
from doran_jax.runs.layout import KeptBase
from doran_jax.runs.record import with_defaults_of_its_format
from doran_jax.runs.train import train
from doran_jax.studies.folder import Outcome, SweepFolder
from doran_jax.studies.grid import Cell, Sweep
from doran_jax.tasks.registry import make_task
from doran_jax.training import cluster

log = logging.getLogger(__name__)


def run_sweep(sweep: Sweep, worker: int = 0, workers: int = 1, only: Sequence[str] = ()) -> None:
    """Runs this worker's share of the cells, of the variants in `only` if any are named. Workers need not talk."""
    folder, _ = finished_sweep(sweep, KeptBase(), worker, workers, only)
    log.info(f"Finished. `doran report` on {folder.path} writes the tables and plots.")


def finished_sweep(
    sweep: Sweep, kept: KeptBase, worker: int = 0, workers: int = 1, only: Sequence[str] = ()
) -> tuple[SweepFolder, list[Cell]]:
    require(0 <= worker < workers, f"--worker counts from 0 and must be below --workers {workers}, not {worker}.")
    for name in only:
        require(name in sweep.variants, f"There is no variant {name!r}. The sweep has: {', '.join(sweep.variants)}.")
    cells, configs = sweep.expand()
    cluster.start(sweep.base.cluster)
    runner = Runner(SweepFolder(str(sweep.base.workdir)), configs, sweep.metric, kept)
    share = [cell for cell in cells if cell.variant in (only or sweep.variants)][worker::workers]
    with cluster.together():
        runner.check_data(share)
        if cluster.is_leader():
            runner.folder.write_record(sweep, cells)
    for number, cell in enumerate(share, start=1):
        log.info(f"Cell {number} of {len(share)}: {cell.variant} on {cell.task} {cell.point or ''}")
        runner.finish([name for candidate in cell.candidates for name in candidate.validation])
        if chosen := runner.folder.chosen(cell, sweep.metric):
            runner.finish(chosen.test)
        else:
            log.warning(f"Every candidate of {cell.variant} on {cell.task} diverged.")
    return runner.folder, cells


@dataclasses.dataclass
class Runner:
    folder: SweepFolder
    configs: dict[str, Config]
    metric: str
    kept: KeptBase

    def check_data(self, cells: list[Cell]) -> None:
        """Finds a missing dataset or test split now, rather than after the tasks before it have been tuned."""
        for cell in {cell.task: cell for cell in cells}.values():
            first = cell.candidates[0]
            task = make_task(self.configs[(first.test or first.validation)[0]])
            task.check_training_source()
            advice = "Give --data.eval, or --seeds with no values to compare on validation data."
            require(not first.test or task.held_out_source, f"{cell.task} has no test split. {advice}")

    def finish(self, names: list[str]) -> None:
        """One finished run is opened again, which refuses a model or data that changed under the same name."""
        with_results = [name for name in names if self.folder.outcome(name).results]
        for name in with_results[:1]:
            self._train(name)
        for name in names:
            if not self.folder.outcome(name).finished:
                self.folder.outcomes[name] = self._train(name)

    @functools.cached_property
    def _earlier(self) -> dict[tuple[Any, ...], dict[str, Any]]:
        """A run's record for each source. A sweep keeps the defaults that it began with, so that its runs compare."""
        started = [name for name in self.configs if self.folder.run(name).record.exists()]
        one_each = {_source(self.configs[name]): name for name in started}
        return {source: self.folder.run(name).read_record() for source, name in one_each.items()}

    def _train(self, name: str) -> Outcome:
        config = self.configs[name]
        template = self._earlier.get(_source(config), {}).get("facts", {}).get("template")
        config = functools.reduce(with_defaults_of_its_format, self._earlier.values(), config)
        data = config.data.with_given(spare_test=True).with_defaults(template=template)
        try:
            results = train(config.with_given(workdir=str(self.folder.run(name).path), data=data), self.kept)
        except DivergedError as error:
            log.warning(f"{name} diverged; the sweep goes on.")
            if cluster.is_leader():
                self.folder.mark_diverged(name, str(error))
            return Outcome(diverged=True)
        if results is None or self.metric not in results:
            raise UserError(f"{name} has no {self.metric}. Give the sweep metric='loss', or data with answers.")
        return Outcome(results)


def _source(config: Config) -> tuple[Any, ...]:
    return config.model, config.data.train, config.data.columns, config.data.template
