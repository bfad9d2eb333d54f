"""`doran report`: the tables and plots of a run or a sweep, finished or not."""

from typing import Any

from etils import epath

from doran_jax.errors import require
from doran_jax.runs.folder import RunFolder
from doran_jax.studies import sweep_plots, sweep_tables
from doran_jax.studies.folder import SweepFolder
from doran_jax.studies.page import Page
from doran_jax.studies.paper import TABLES
from doran_jax.studies.run_report import describe_run
from doran_jax.studies.scores import gather


def report(path: str) -> epath.Path:
    """Writes `path/report/`, and returns its index.md."""
    run, sweep = RunFolder(path), SweepFolder(path)
    require(run.record.exists() or sweep.record.exists(), f"{path} is neither a run nor a sweep.")
    record = sweep.read_record() if sweep.record.exists() else run.read_record()
    page = Page(run.path / "report", run.path.name)
    if sweep.record.exists():
        _describe_sweep(page, sweep, record)
    else:
        describe_run(page, run, record)
    return page.save()


def _describe_sweep(page: Page, folder: SweepFolder, record: dict[str, Any]) -> None:
    cells, chosen_by = record["cells"], record["metric"]
    for metric in dict.fromkeys([chosen_by, "loss"]):
        rows, tasks = gather(folder, cells, chosen_by, metric)
        if any(row.scores or row.diverged for row in rows):
            sweep_tables.result_tables(page, rows, tasks, metric, TABLES.get(record["paper"]))
            if metric == chosen_by:
                sweep_plots.comparison(page, rows, tasks, metric)
                sweep_plots.grid_curves(page, rows, tasks, metric)
    if validated := [cell for cell in cells if cell.candidates[0].validation]:
        sweep_tables.validation_table(page, folder, validated, chosen_by)
        sweep_plots.sensitivity(page, folder, validated, chosen_by)
    sweep_tables.run_list(page, folder, cells)
