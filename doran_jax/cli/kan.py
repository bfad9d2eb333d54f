"""`doran kan`: fit, predict, solve and verify."""

import dataclasses
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from doran_jax.cli.flags import parse, read_config
from doran_jax.errors import require
from doran_jax.kan import Architecture, Training

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Trains:
    workdir: str
    """Write to this folder, which must be new or empty."""
    architecture: Annotated[Architecture, tyro.conf.arg(name="")] = dataclasses.field(default_factory=Architecture)
    training: Annotated[Training, tyro.conf.arg(name="")] = dataclasses.field(default_factory=Training)


@dataclass(frozen=True, kw_only=True)
class Reads:
    data: Path
    """Read this table."""
    encoding: str | None = None
    """Read a text file in this encoding, such as cp1252 or utf-16. Default: UTF-8."""
    decimal: Literal[".", ","] | None = None
    """Numbers have this decimal mark. Default: the one that the file's numbers show."""


@dataclass(frozen=True, kw_only=True)
class Fit(Trains, Reads):
    """Fit one column of a table to the others, and report the error on held-out rows."""

    target: str
    """Predict this column."""
    inputs: tuple[str, ...] = ()
    """Predict it from these columns. Default: all the others."""
    categories: tuple[str, ...] = ()
    """The numbers in these inputs are only names. Columns of text are categories anyway."""
    eval: Path | None = None
    """Report the error on this table. Default: a fifth of the data."""


def fit(options: Fit) -> None:
    from doran_jax.data.numbers import read_cells
    from doran_jax.data.tables import column_name
    from doran_jax.files import new_folder

    target = column_name(options.target)
    inputs, categories = ([column_name(name) for name in names] for names in (options.inputs, options.categories))
    require(len({target, *inputs}) > len(inputs), "--inputs names a column twice, or names the target.")
    with new_folder(options.workdir) as folder:
        table = read_cells(options.data, [target, *inputs], options.encoding)
        inputs = inputs or [name for name in table.cells if name != target]
        require(inputs, f"{options.data} has no column beside {options.target}.")
        require(set(categories) <= set(inputs), f"--categories must be among the inputs: {', '.join(inputs)}.")
        categories += [n for n in inputs if not table.is_numeric(n) or (table.is_label(n) and not options.inputs)]
        x = table.columns([target, *inputs], categories, options.decimal)
        y, held_out = x.pop(target), None
        if options.eval:
            test_table = read_cells(options.eval, [target], options.encoding)
            shared = [name for name in (target, *inputs) if name in test_table.cells]
            test_x = test_table.columns(shared, categories, options.decimal)
            held_out = test_x, test_x.pop(target)

        from doran_jax.kan.figures import plot_fit, plot_losses
        from doran_jax.kan.fitting import fit

        trained = fit(x, y, held_out, options.architecture, options.training)
        trained.model.save(folder)
        plot_fit(folder / "fit.png", trained, x, target)
        plot_losses(folder / "loss.png", trained)
        for name, column in trained.results["columns"].items():
            log.info(f"{name}: {column['use']}" + (f"; effect {column['effect']:.3g}" if "effect" in column else ""))
        close = trained.results.pop("near_duplicates")
        examples = [[str(table.places[row]) for row in pair] for pair in close[:10]]
        _report(folder, trained.results | {"near_duplicates": len(close), "near_duplicate_examples": examples})
    if overlap := trained.results["held_out_rows_in_training"]:
        log.warning(f"{overlap} rows of {options.eval} are also in {options.data}, so rmse is too low.")
    log.info(f"Saved to {options.workdir}.")


@dataclass(frozen=True, kw_only=True)
class Predict(Reads):
    """Print a table as CSV, with a saved model's prediction added to each row."""

    run: str
    """Use the model that fit or solve wrote to this folder."""


def predict(options: Predict) -> None:
    import numpy as np

    from doran_jax.data.numbers import read_cells
    from doran_jax.kan.model import Model

    model = Model.load(options.run)
    require(model.inputs, f"{options.run} was fitted to arrays, so its inputs have no names. Call it from Python.")
    names = [column.name for column in model.used]
    numbers = [column.name for column in model.used if column.levels is None]
    table = read_cells(options.data, names, options.encoding, keep_blank=True)
    mark = table.decimal_mark(numbers, options.decimal)
    x = table.columns(names, set(names) - set(numbers), mark) or {"": np.zeros(len(table.places))}  # None may matter.
    predictions = np.where(table.blank_rows(), np.nan, model(x))
    answered = ~np.isnan(predictions)
    notes = {
        "have no prediction, being empty, incomplete or outside the problem's box": ~answered,
        "lie beyond the training range, where only the model's linear part goes on": answered & model.out_of_range(x),
    }
    for column in model.used:
        notes[f"have a {column.name} that is missing or new"] = answered & column.is_filled(x[column.name])
    for note, mask in notes.items():
        if mask.any():
            log.warning(f"{mask.sum()} rows {note}; the first is {table.places[int(mask.argmax())]}.")
    table.write_csv(sys.stdout, "prediction", predictions, mark)


@dataclass(frozen=True, kw_only=True)
class Solve(Trains):
    """Solve u_t - sum h_ij u_ij - sum g_i u_i - l u = source in a box."""

    problem: str
    """Solve heat, advection, fokker_planck, anisotropic, or the Problem from a Python file's get_problem()."""
    tolerance: float | None = None
    """With lm, the command fails if the estimated relative L2 error stays above this. Default: 1e-4."""
    interior: int | None = None
    """A network starts with this many points inside the box. Default: 600 for each coordinate of space."""
    boundary: int | None = None
    """It starts with this many on the boundary. Default: 180 for each coordinate of space."""


def solve(options: Solve) -> None:
    from doran_jax import kan
    from doran_jax.files import new_folder
    from doran_jax.kan.figures import plot_solution

    known = options.problem in kan.PROBLEMS
    require(known or Path(options.problem).is_file(), f"--problem is neither a file nor in {', '.join(kan.PROBLEMS)}.")
    problem = kan.PROBLEMS[options.problem] if known else read_config(options.problem, kan.Problem, "get_problem")
    shortfall = None
    with new_folder(options.workdir) as folder:
        try:
            trained = kan.solve(
                problem, options.architecture, options.training, options.interior, options.boundary, options.tolerance
            )
        except kan.ToleranceError as error:
            trained, shortfall = error.trained, str(error)
        trained.model.save(folder)
        plot_solution(folder / "solution.png", trained, problem)
        _report(folder, trained.results)
    require(not shortfall, f"{shortfall} The best that was found is in {options.workdir}.")
    log.info(f"Saved to {options.workdir}.")


@dataclass(frozen=True)
class Verify:
    """Plot the loss against the bounds of Theorems 1 to 4, and the Gram matrix's concentration and drift."""

    workdir: str = "runs/kan_verify"
    """Write to this folder, which must be new or empty."""
    width: int = 1024
    """The networks have this many hidden units."""
    streams: int = 16
    """SGD's bound holds for the mean over this many streams of batches."""
    seed: int = 0
    """This decides the points and the networks' starts."""


def verify(options: Verify) -> None:
    from doran_jax import kan
    from doran_jax.files import new_folder
    from doran_jax.kan.figures import plot_verification

    with new_folder(options.workdir) as folder:
        verification = kan.verify(options.width, options.streams, options.seed)
        plot_verification(folder / "theorems.png", verification)
        for name, curve in verification.curves.items():
            under = curve.starts - curve.starts_over_bound
            log.info(f"{name}: observed under the bound from {under} of {curve.starts} starts")
        _report(folder, verification.results)
    log.info(f"Saved to {options.workdir}.")


def _report(folder: Path, results: dict[str, Any]) -> None:
    from doran_jax.files import write_json

    write_json(folder / "results.json", results)
    for name, value in results.items():
        if isinstance(value, int | float):
            log.info(f"{name:<27}{value:.4g}" if isinstance(value, float) else f"{name:<27}{value}")


def kan(flags: list[str]) -> None:
    commands: dict[type, Any] = {Fit: fit, Predict: predict, Solve: solve, Verify: verify}
    options = parse(Fit | Predict | Solve | Verify, "kan", flags or ["--help"])  # type: ignore[arg-type]
    commands[type(options)](options)
