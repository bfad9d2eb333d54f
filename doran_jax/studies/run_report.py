"""The report on one run."""

import re
from typing import Any

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from doran_jax.config import DataConfig
from doran_jax.files import read_json
from doran_jax.runs.folder import RunFolder
from doran_jax.studies.classifier_report import describe_classifier
from doran_jax.studies.page import Page
from doran_jax.training.metrics import read_journal

VALIDATED = {"eval_loss": "Validation", "eval_response_loss": "Validation, responses alone"}
PLOTTED = {"tau": "Tau", "least_norm": "Least column norm", "mean_gain": "Mean gain, m / (n + tau)"}


def describe_run(page: Page, folder: RunFolder, record: dict[str, Any]) -> None:
    steps = read_journal(folder.metrics)
    config, results = record["config"], folder.final_results() or {}
    facts = {
        "Model": config["model"],
        "Data": config["data"]["train"],
        "Method": f"{config['adapter']['method']}, rank {config['adapter']['rank']}",
        "Learning rate": config["optim"]["learning_rate"],
        "Steps": f"{steps[-1]['step'] if steps else 0} of {record['steps']}",
        **{f"Held-out {name}": f"{results[name]:.4f}" for name in ("loss", "accuracy", "chrf") if name in results},
    }
    page.table("summary", ["Run", folder.path.name], list(facts.items()))
    if steps:
        page.heading("Training")
        with page.plot("loss", 2) as panels:
            for axes, name in zip(panels, ("loss", "gradient_norm"), strict=True):
                _curve(axes, np.array([row["step"] for row in steps]), np.array([row[name] for row in steps]))
                axes.set(xlabel="Step", title=name.replace("_", " ").capitalize())
            for name, label in VALIDATED.items():
                if curve := [(row["step"], row[name]) for row in steps if name in row]:
                    panels[0].plot(*zip(*curve, strict=True), "o-", label=label)
                    panels[0].legend()
    if validated := [row for row in steps if "eval_loss" in row]:
        names = [name for name in validated[-1] if name.startswith("eval_")]
        rows = [[row["step"], *(f"{row.get(name, np.nan):.4f}" for name in names)] for row in validated]
        page.table("validation", ["Step", *names], rows)
    if "majority" in results and (predictions := _predictions_of(folder, results)):
        describe_classifier(page, record["facts"]["labels"], predictions, DataConfig(**config["data"]))
    if moments := read_journal(folder.layers):
        page.heading("Layers")
        _layers(page, moments)


def _predictions_of(folder: RunFolder, results: dict[str, Any]) -> list[dict[str, Any]]:
    """A later evaluation moves them to `earlier/N`."""
    paths = [folder.results, *folder.earlier.glob(f"*/{folder.results.name}")]
    return read_journal(next(path for path in paths if read_json(path) == results).parent / folder.predictions.name)


def _curve(axes: Any, steps: np.ndarray, values: np.ndarray) -> None:
    window = len(steps) // 25
    axes.plot(steps, values, alpha=0.35 if window > 1 else 1, marker="." if len(steps) < 25 else "")
    if window > 1:
        smooth = (np.convolve(x, np.ones(window) / window, "valid") for x in (steps, values))
        axes.plot(*smooth, color="C0", label=f"Mean of {window}")
        axes.legend()


def _layers(page: Page, moments: list[dict[str, Any]]) -> None:
    steps, last = [moment["step"] for moment in moments], moments[-1]["kernels"]
    depth = {module: int(re.findall(r"\d+", module)[0]) for module in last}
    modules = sorted(last, key=lambda module: (depth[module], module))
    targets = list(dict.fromkeys(module.rpartition("/")[2] for module in modules))
    colours: Any = ScalarMappable(Normalize(0, max(*depth.values(), 1)), matplotlib.colormaps["viridis"])
    for name, title in PLOTTED.items():
        if not any(own.get(name) for own in last.values()):
            continue
        with page.plot(name, len(targets)) as panels:
            for module in modules:
                target = module.rpartition("/")[2]
                axes = panels[targets.index(target)]
                axes.plot(steps, [m["kernels"][module][name] for m in moments], color=colours.to_rgba(depth[module]))
                axes.set(xlabel="Step", title=f"{title}: {target}")
            panels[0].figure.colorbar(colours, ax=panels, label="Layer", format="{x:g}")
    names = list(last[modules[0]])
    page.text(f"After step {steps[-1]}:")
    page.table("layers", ["Kernel", *names], [[m, *(f"{last[m][name]:.4g}" for name in names)] for m in modules])
