"""Puts imports off, so that the command line starts without JAX and runs without PyTorch."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

is_program = False
"""Whether the process is ours alone, so that no caller can want transformers' PyTorch models later."""


@contextlib.contextmanager
def hidden(module: str) -> Iterator[None]:
    """Makes `module` seem not to be installed, unless it is already imported."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[module] is None:
            del sys.modules[module]


def import_transformers() -> Any:
    """It looks for PyTorch once, and where it finds it, spends seconds on importing it for any config or tokenizer."""
    with hidden("torch") if is_program else contextlib.nullcontext():
        import transformers

        transformers.is_torch_available()
    return transformers
