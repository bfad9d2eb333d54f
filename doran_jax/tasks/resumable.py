"""What an evaluation saves as it goes, so that a crash or a kill loses little."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class Resumable:
    """This one saves nothing. A run folder has its own."""

    def once(self, inputs: Sequence[Any], compute: Callable[[], np.ndarray]) -> np.ndarray:
        """`compute()`, or what it gave an earlier attempt for the same `inputs`, which are arrays, numbers or text."""
        return compute()

    def save_results(self, results: dict[str, Any]) -> None:
        """The scores so far, before slow or risky work."""


UNSAVED = Resumable()
