"""The sweep folder: its list of cells, and how each run ended."""

import dataclasses
import statistics
from typing import Any, NamedTuple

from doran_jax.errors import require
from doran_jax.files import absolute_path, read_versioned, write_json, write_text
from doran_jax.runs.folder import RunFolder
from doran_jax.studies.grid import Candidate, Cell, Sweep

FORMAT = 1
DIVERGED = "diverged.txt"


class Outcome(NamedTuple):
    """Neither field is set for a run that has yet to finish."""

    results: dict[str, Any] | None = None
    diverged: bool = False

    @property
    def finished(self) -> bool:
        return self.diverged or self.results is not None


class SweepFolder:
    def __init__(self, path: str) -> None:
        self.path = absolute_path(path)
        self.record = self.path / "sweep.json"
        self.outcomes: dict[str, Outcome] = {}

    def write_record(self, sweep: Sweep, cells: list[Cell]) -> None:
        require(
            not (self.path / "config.json").exists(), f"{self.path} holds a run or a model. Choose another --workdir."
        )
        if self.record.exists():
            self.read_record()
        self.path.mkdir(parents=True, exist_ok=True)
        about = {"format": FORMAT, "metric": sweep.metric, "paper": sweep.paper}
        write_json(self.record, about | {"cells": [dataclasses.asdict(cell) for cell in cells]})

    def read_record(self) -> dict[str, Any]:
        record = read_versioned(self.record, "cells", FORMAT, "a sweep's record")
        cells = [
            Cell(**cell | {"candidates": [Candidate(**c) for c in cell["candidates"]]}) for cell in record["cells"]
        ]
        return record | {"cells": cells}

    def run(self, name: str) -> RunFolder:
        return RunFolder(str(self.path / "runs" / name))

    def outcome(self, name: str) -> Outcome:
        if name not in self.outcomes:
            run = self.run(name)
            self.outcomes[name] = Outcome(run.final_results(), (run.path / DIVERGED).exists())
        return self.outcomes[name]

    def mark_diverged(self, name: str, message: str) -> None:
        write_text(self.run(name).path / DIVERGED, message + "\n")

    def validation_score(self, candidate: Candidate, metric: str) -> float | None:
        """The mean over seeds, or None unless every one of them has results."""
        results = [outcome.results for outcome in map(self.outcome, candidate.validation) if outcome.results]
        complete = results and len(results) == len(candidate.validation)
        return statistics.fmean(own[metric] for own in results) if complete else None

    def chosen(self, cell: Cell, metric: str) -> Candidate | None:
        """The best on validation data; ties go to the lower loss. None until all have run, or if all diverged."""
        if not cell.candidates[0].validation:
            return cell.candidates[0]
        if not all(self.outcome(name).finished for candidate in cell.candidates for name in candidate.validation):
            return None

        def badness(candidate: Candidate) -> tuple[float, float]:
            score, loss = (self.validation_score(candidate, name) or 0.0 for name in (metric, "loss"))
            return -score if metric == "accuracy" else score, loss

        finite = [candidate for candidate in cell.candidates if self.validation_score(candidate, "loss") is not None]
        return min(finite, key=badness, default=None)
