"""What a sweep compares, and the runs that this takes."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from doran_jax.config import INCIDENTAL, Config, is_among
from doran_jax.errors import require
from doran_jax.studies.paper import TABLES

Settings = Mapping[str, Any]
"""By dotted name, such as `optim.learning_rate`."""

SET_BY_THE_SWEEP = ("seed", "workdir", "data.validate")
FORMAT_1_DEFAULTS = {"adapter.targets": ("q", "v"), "batch_size": 32}
"""They are left out of a run's name, as None is, so that a stored sweep finds its runs."""


class Tune:
    """In place of a variant's setting: the values that validation chooses from."""

    def __init__(self, *values: Any) -> None:
        self.values = values


@dataclass(frozen=True)
class Candidate:
    """One choice of the tuned settings, and its runs' folder names, by seed."""

    settings: Settings
    validation: list[str]
    test: list[str]


@dataclass(frozen=True)
class Cell:
    """One number in the results. Only the candidate that validates best has its test runs made."""

    task: str
    variant: str
    point: Settings
    candidates: list[Candidate]


@dataclass(frozen=True)
class Sweep:
    base: Config
    """Its `workdir` is the sweep's folder."""
    variants: Mapping[str, Settings] = field(default_factory=lambda: {"base": {}})
    """The rows of the table, by name. Differences are taken from the first."""
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Settings whose every combination is reported."""
    tune: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Settings that are chosen on validation data, anew for each cell. A variant's own value outranks them."""
    tasks: Sequence[str] = ()
    """Values of `data.train`, the columns of the table. Default: the base's."""
    seeds: Sequence[int] = (0, 1, 2)
    """Of the test runs. With none, the sweep only validates."""
    validation_seeds: Sequence[int] = (0,)
    metric: Literal["accuracy", "loss"] = "accuracy"
    paper: str | None = None
    """Which of the paper's tables to show beside the results."""

    def __post_init__(self) -> None:
        require(self.base.workdir, "A sweep needs a workdir in its base config.")
        require(self.variants and self.validation_seeds, "A sweep needs a variant, and a validation seed.")
        require(self.metric in ("accuracy", "loss"), f"The metric is {self.metric!r}; choose accuracy or loss.")
        require(self.paper in (None, *TABLES), f"The paper's tables are {', '.join(TABLES)}, not {self.paper!r}.")
        listed = {"tasks": self.tasks, "seeds": self.seeds, "validation_seeds": self.validation_seeds}
        for name, values in {**self.grid, **self.tune, **listed}.items():
            require(isinstance(values, tuple | list | range), f"{name} takes a tuple of values, not {values!r}.")
            require(len(set(map(str, values))) == len(values), f"{name} lists a value twice.")
            require(name not in FORMAT_1_DEFAULTS or None not in values, f"Spell out each value of {name}.")
            require(values or name in listed, f"{name} has no values.")
        for name in SET_BY_THE_SWEEP:
            require(name not in self.varied, f"A sweep sets {name} itself.")
        for name in self.grid:
            in_variant = any(name in settings for settings in self.variants.values())
            require(name not in self.tune and not in_variant, f"{name} is in the grid, so nothing else may set it.")

    @property
    def varied(self) -> set[str]:
        return {*self.grid, *self.tune, *itertools.chain(*self.variants.values())}

    def expand(self) -> tuple[list[Cell], dict[str, Config]]:
        """The cells, and the config of each run that they name. Cells that can share a compiled step are adjacent."""
        sources = list(map(str, self.tasks)) or [self.base.data.train or ""]
        require(all(sources), "Give --data.train, or --tasks.")
        tasks = {_task_name(source): source for source in sources}
        tasks = tasks if len(tasks) == len(sources) else dict(zip(sources, sources, strict=True))
        cells = []
        configs: dict[str, Config] = {}

        def runs(label: str, settings: Settings, seeds: Sequence[int]) -> list[str]:
            made = [self.base.with_settings({**settings, "seed": seed}) for seed in seeds]
            names = [f"{_slug(label)}-{_digest(config)}" for config in made]
            configs.update(zip(names, made, strict=True))
            return names

        for variant, point, task in itertools.product(self.variants, _combinations(self.grid), tasks):
            own = {name: Tune(*values) for name, values in self.tune.items()} | dict(self.variants[variant])
            choices = list(_combinations({name: v.values for name, v in own.items() if isinstance(v, Tune)}))
            require(choices, f"{variant} has a Tune with no values.")
            validation_seeds = self.validation_seeds if len(choices) > 1 or not self.seeds else ()
            candidates = []
            for chosen in choices:
                settings = {"data.train": tasks[task], **own, **point, **chosen}
                validation = runs(f"{task}-{variant}-val", settings | {"data.validate": True}, validation_seeds)
                candidates.append(Candidate(chosen, validation, runs(f"{task}-{variant}-test", settings, self.seeds)))
            cells.append(Cell(task, variant, point, candidates))
        return cells, configs


def _combinations(axes: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _task_name(source: str) -> str:
    return Path(source.rpartition(":")[2]).stem or source


def _slug(label: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[-80:].lstrip("-")


def _digest(config: Config) -> str:
    """Of what differs from the defaults, so that a setting added in a later release renames nothing."""
    default = Config().flat()
    own = {name: v for name, v in config.flat().items() if v != default[name] and not is_among(name, INCIDENTAL)}
    own = {name: value for name, value in own.items() if (name, value) not in FORMAT_1_DEFAULTS.items()}
    return hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:10]
