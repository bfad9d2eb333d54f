"""One sequence of tokens, as it is trained on or scored."""

from typing import NamedTuple

import numpy as np


class Example(NamedTuple):
    tokens: np.ndarray
    supervised: np.ndarray
    """By position, so an end token is learned even if it is also the padding token."""
    response_start: int = 0
    """Where the last response begins. What comes before is exactly the evaluation prompt."""
