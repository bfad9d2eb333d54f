"""Which inputs matter. A network given fifty inputs spends its rows on the forty-seven that do not."""

import numpy as np
import scipy.stats

DEGREE = 5
MOST_TERMS = 150
MOST_CELLS = 2_000_000
"""Past this, the inputs are chosen on a sample of the rows."""
MARGIN = 7
"""Added to `2 log(candidates)`, about the highest chi-square that chance gives. Noise then seldom passes."""
WEAK_EVIDENCE = 2.7
"""Twice the log likelihood ratio that a variance of zero exceeds once in 20 times."""


def relevant_inputs(x: np.ndarray, y: np.ndarray, repeats: int = 1) -> set[int]:
    """Forward selection among polynomials of one input, and products of an input with another or with a chosen term.

    `repeats` says how many times over the table holds its rows, which adds no evidence.
    """
    rows = np.random.default_rng(0).permutation(len(x))[: MOST_CELLS // x.shape[1]]
    x, residual = x[rows], y[rows] - y[rows].mean()
    count, inputs = x.shape
    ranks = _standardise(scipy.stats.rankdata(x, axis=0))
    powers = np.polynomial.legendre.legvander(ranks / 3**0.5, DEGREE)
    powers[..., 0] = x
    singles = _standardise(powers.reshape(count, -1))
    basis = np.full((count, 1), count**-0.5)
    factors, factor_inputs = ranks, [{index} for index in range(inputs)]
    chosen: set[int] = set()
    floor = 1e-20 * (residual @ residual)
    while len(chosen) < inputs and basis.shape[1] <= min(MOST_TERMS, count / repeats / 2):
        if residual @ residual <= floor:
            break
        norms = np.einsum("ij,ij->j", singles, singles)
        explained = (residual @ singles) ** 2 / np.maximum(norms, 1e-9 * count) / (residual @ residual)
        scores = -(count / repeats - basis.shape[1]) * np.log1p(-explained.clip(max=1 - 1e-15))
        best = int(scores.argmax())
        if scores[best] > 2 * np.log(len(scores)) + MARGIN:
            term, term_inputs = _standardise(powers.reshape(count, -1)[:, best]), {best // (DEGREE + 1)}
        else:
            # Each product has its own variance, since what is unexplained is seldom of even size.
            weighted = factors * residual[:, None]
            scores = (weighted.T @ ranks) ** 2 / ((weighted**2).T @ ranks**2 + floor) / repeats
            factor, other = divmod(int(scores.argmax()), inputs)
            if scores.max() <= 2 * np.log(scores.size) + MARGIN:
                break
            term, term_inputs = _standardise(factors[:, factor] * ranks[:, other]), factor_inputs[factor] | {other}
        chosen |= term_inputs
        factors = np.column_stack([factors, term])
        factor_inputs.append(term_inputs)
        direction = term - basis @ (term @ basis)
        direction /= np.linalg.norm(direction)
        basis = np.column_stack([basis, direction])
        residual = residual - direction * (direction @ residual)
        singles -= np.outer(direction, direction @ singles)
    return chosen


def weak_effects(chosen: np.ndarray, others: np.ndarray, residual: np.ndarray, repeats: int = 1) -> np.ndarray:
    """Slopes of the `others`, if together they explain what no single one does, and zeros if not.

    It is ridge regression beside the `chosen` inputs, with the penalty of the highest marginal likelihood.
    """
    known = np.column_stack([chosen, np.ones(len(chosen))])
    spread = np.where(others.std(0) > 0, others.std(0), 1)
    both = np.column_stack([others / spread, residual])
    both -= known @ np.linalg.lstsq(known, both)[0]
    moments = both.T @ both
    spectrum, vectors = np.linalg.eigh(moments[:-1, :-1])
    along, freedom = moments[-1, :-1] @ vectors, len(both) / repeats - known.shape[1]
    ridges = len(both) * np.logspace(-6, 4, 41)[:, None]
    unexplained = 1 - (along**2 / (spectrum + ridges)).sum(1) / max(moments[-1, -1], 1e-300)
    evidence = -freedom * np.log(unexplained.clip(1e-300)) - np.log1p(spectrum / ridges).sum(1)
    if evidence.max() <= WEAK_EVIDENCE:
        return np.zeros(others.shape[1])
    return np.asarray(vectors @ (along / (spectrum + ridges[evidence.argmax()])) / spread)


def _standardise(values: np.ndarray) -> np.ndarray:
    return np.asarray((values - values.mean(0)) / np.maximum(values.std(0), 1e-9))
