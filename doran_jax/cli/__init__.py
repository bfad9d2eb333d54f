"""The `doran` command. A command imports JAX only after its flags have been parsed."""

import importlib
import sys
from collections.abc import Sequence

from doran_jax import lazy
from doran_jax.cli.console import console

COMMANDS = {
    "train": ("train:train", "Fine-tune a model, or resume a run"),
    "tune": ("train:tune", "Find the learning rate with a few short runs, then train"),
    "plan": ("train:plan", "Show parameters, memory and data without loading weights"),
    "eval": ("use:evaluate", "Evaluate a run, a model or a PEFT adapter"),
    "generate": ("generate:generate", "Answer prompts with a run"),
    "chat": ("generate:chat", "Talk to a run in the terminal"),
    "predict": ("predict:predict", "Label images, or the rows of a table, with a run"),
    "prepare": ("train:prepare", "Download and convert a TFDS, VTAB-1K or FGVC dataset"),
    "export": ("use:export", "Write a PEFT adapter or a merged model"),
    "sweep": ("studies:sweep", "Tune and compare settings over tasks and seeds"),
    "report": ("studies:report", "Write the tables and plots of a run or a sweep"),
    "simulate": ("studies:simulate", "Simulate the mixture-of-experts theory of the DoRAN paper"),
    "kan": ("kan:kan", "Fit a table, solve a PDE or check the convergence theorems with a two-layer KAN"),
}
USAGE = "\n".join(
    ["usage: doran COMMAND [--help]\n", *(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())]
)


def program(*command: str) -> None:
    """The entry point of a process."""
    lazy.is_program = True
    main([*command, *sys.argv[1:]])


def main(arguments: Sequence[str]) -> None:
    name, *flags = arguments or ["--help"]
    if name in ("-h", "--help"):
        print(USAGE)
        return
    if name not in COMMANDS:
        sys.exit(f"error: there is no command {name!r}.\n{USAGE}")
    module, function = COMMANDS[name][0].split(":")
    with console():
        getattr(importlib.import_module(f"doran_jax.cli.{module}"), function)(flags)
