"""Which inputs matter. A network given fifty inputs spends its rows on the forty-seven that do not."""

import numpy as np
import scipy.stats

DEGREE, DEGREE_IN_PRODUCTS = 5, 3
MOST_TERMS = 150
MOST_CELLS = 2_000_000
"""Past this, the inputs are chosen on a sample of the rows."""
MARGIN = 7
"""Added to `2 log(candidates)`, about the highest chi-square that chance gives. Noise then seldom passes."""
LINEAR_MARGIN = 2
"""The same for a slope alone, which costs far less than an input of the network if it is noise."""
WEAK_EVIDENCE = 2.7
"""Twice the log likelihood ratio that a variance of zero exceeds once in 20 times."""


def relevant_inputs(x: np.ndarray, y: np.ndarray, repeats: int = 1) -> set[int]:
    """Forward selection among polynomials of one input, and their products with each other or with a chosen term.

    `repeats` says how many times over the table holds its rows, which adds no evidence.
    """
    rows = np.random.default_rng(0).permutation(len(x))[: MOST_CELLS // x.shape[1]]
    x, residual = x[rows], y[rows] - y[rows].mean()
    count, inputs = x.shape
    ranks = _standardise(scipy.stats.rankdata(x, axis=0))
    powers = np.polynomial.legendre.legvander(ranks / 3**0.5, DEGREE)
    waves = _standardise(powers[..., 1 : DEGREE_IN_PRODUCTS + 1].reshape(count, -1))
    powers[..., 0] = x
    singles = _standardise(powers.reshape(count, -1))
    basis = np.full((count, 1), count**-0.5)
    factors, factor_inputs = waves, [{index // DEGREE_IN_PRODUCTS} for index in range(waves.shape[1])]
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
            scores = (weighted.T @ waves) ** 2 / ((weighted**2).T @ waves**2 + floor) / repeats
            factor, other = divmod(int(scores.argmax()), waves.shape[1])
            if scores.max() <= 2 * np.log(scores.size) + MARGIN:
                break
            term = _standardise(factors[:, factor] * waves[:, other])
            term_inputs = factor_inputs[factor] | factor_inputs[other]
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
    """Slopes of the `others`, beside the `chosen` inputs.

    If together they explain something, it is ridge regression with the penalty of the highest marginal likelihood.
    If not, only those that stand out alone get a slope.
    """
    known = np.column_stack([chosen, np.ones(len(chosen))])
    spread = np.where(others.std(0) > 0, others.std(0), 1)
    both = np.column_stack([others / spread, residual])
    both -= known @ np.linalg.lstsq(known, both)[0]
    moments = both.T @ both
    spectrum, vectors = np.linalg.eigh(moments[:-1, :-1])
    along, freedom = moments[-1, :-1] @ vectors, len(both) / repeats - known.shape[1]
    total = max(moments[-1, -1], 1e-200)
    ridges = len(both) * np.logspace(-6, 4, 41)[:, None]
    unexplained = 1 - (along**2 / (spectrum + ridges)).sum(1) / total
    evidence = -freedom * np.log(unexplained.clip(1e-300)) - np.log1p(spectrum / ridges).sum(1)
    if evidence.max() > WEAK_EVIDENCE:
        return np.asarray(vectors @ (along / (spectrum + ridges[evidence.argmax()])) / spread)
    scores = freedom * moments[-1, :-1] ** 2 / (moments.diagonal()[:-1].clip(1e-9) * total)
    passing, slopes = np.flatnonzero(scores > 2 * np.log1p(len(scores)) + LINEAR_MARGIN), np.zeros(len(scores))
    slopes[passing] = np.linalg.lstsq(both[:, passing], both[:, -1], rcond=1e-10)[0]
    return np.asarray(slopes / spread)


def _standardise(values: np.ndarray) -> np.ndarray:
    return np.asarray((values - values.mean(0)) / np.maximum(values.std(0), 1e-9))
